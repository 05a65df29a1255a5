"""`devpool sleep` and `wake`, and processes under --swap in `stats`, `top`, events and metrics."""

import contextlib
import fcntl
import os
import pty
import re
import shutil
import signal
import struct
import subprocess
import termios

import pytest
from command import BUILD, MIB, NASTY, environment, eventually

GIB = 1 << 30
SWAP = {"DEVPOOL_SWAP": "on", "DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "100M"}
NVML = BUILD / "tests/view/.libs"
CARD = "SIM-00000000-0000-0000-0000-000000000000"  # GPU 1 of the stand-in for NVML
RING = 512


def swap_of(host, pid):
    return host.run("stats", pid, "--json").json["processes"][0]["swap"]


def holder(host, size, **how):
    return host.start(**SWAP | how).do(f"weights {size * MIB}")


def test_sleep_and_wake_a_process(host):
    puppet = holder(host, 64)
    slept = host.run("sleep", puppet.pid, "--json").json
    assert (slept["moved_bytes"], slept["stayed_bytes"]) == (64 * MIB, 0)
    (process,) = slept["processes"]
    assert (process["pid"], process["error"]) == (puppet.pid, None)
    assert process["swap"]["state"] == "held" and host.pool(puppet)["reserved_bytes"] == 0
    assert re.search(rf"{puppet.pid} +held +0 B +0 B +64 MiB +1 ", host.run("stats").out)
    assert "0 B left the card" in host.run("sleep", puppet.pid).out
    assert "64 MiB came back to the card, and 0 B stayed away" in host.run("wake", puppet.pid).out
    assert swap_of(host, puppet.pid)["state"] == "on_card"
    assert host.run("wake", puppet.pid, "--json").json["moved_bytes"] == 0


def test_a_held_process_waits_for_the_wake_unless_told_otherwise(host):
    puppet = holder(host, 64)
    host.run("sleep", puppet.pid, "--until-used")
    assert swap_of(host, puppet.pid)["state"] == "away"
    puppet.do(f"weights {2 * MIB}")
    assert swap_of(host, puppet.pid)["away_bytes"] == 0

    host.run("sleep", puppet.pid)
    os.write(puppet.process.stdin.fileno(), f"weights {2 * MIB}\n".encode())
    assert [host.pool(puppet)["reserved_bytes"] for _ in range(5)] == [0] * 5
    host.run("wake", puppet.pid)
    assert puppet.process.stdout.readline() == b"0\n"


def test_a_pid_covers_its_descendants_and_no_others(host):
    shell = ("sh", "-c", '"$@"; true', "-")
    launcher = holder(host, 20, prefix=shell * 2)
    bystander = holder(host, 30)
    (process,) = host.run("sleep", launcher.pid, "--json").json["processes"]
    assert process["pid"] != launcher.pid and process["moved_bytes"] == 20 * MIB
    assert swap_of(host, bystander.pid)["state"] == "on_card"
    assert host.run("wake", process["id"], "--json").json["moved_bytes"] == 20 * MIB
    assert "no process '0'" in host.run("sleep", 0, status=2).err
    launcher.finish()


def test_sleep_and_wake_a_group(host):
    members = [holder(host, size) for size in (20, 30)]
    plain = holder(host, 10, DEVPOOL_SWAP="off")
    exempt = holder(host, 10, DEVPOOL_SWAP="exempt")
    stranger = holder(host, 40, DEVPOOL_GROUP="other")
    outcome = host.run("sleep", "--group", "team", "--json")
    assert {p["pid"] for p in outcome.json["processes"]} == {puppet.pid for puppet in members}
    assert outcome.json["moved_bytes"] == 50 * MIB and f"{plain.pid} is left as" in outcome.err
    assert swap_of(host, stranger.pid)["state"] == "on_card"
    assert "no process is in" in host.run("wake", "--group", "team", "--owner", "g1", status=2).err
    woken = host.run("wake", "--group", "team", "--owner", f"u{os.geteuid()}")
    assert "50 MiB came back" in woken.out
    assert f"{exempt.pid} is left as" in outcome.err
    assert "is exempt" in host.run("sleep", exempt.pid, status=2).err
    assert "devpool run --swap" in host.run("sleep", plain.pid, status=2).err


def test_a_stopped_member_does_not_keep_the_rest_awake_and_obeys_later(host):
    stopped, other = holder(host, 20), holder(host, 30)
    os.kill(stopped.pid, signal.SIGSTOP)
    os.waitpid(stopped.pid, os.WUNTRACED)
    report = host.run("sleep", "--group", "team", "--json", status=3).json
    errors = {process["pid"]: process["error"] for process in report["processes"]}
    assert "it is stopped" in errors[stopped.pid] and errors[other.pid] is None
    assert report["moved_bytes"] == 30 * MIB
    os.kill(stopped.pid, signal.SIGCONT)
    eventually(lambda: swap_of(host, stopped.pid)["state"] == "held")


def test_a_wake_without_room_says_why_and_happens_later(host):
    sleeper = holder(host, 64)
    host.run("sleep", sleeper.pid)
    exempt = holder(host, 64, DEVPOOL_SWAP="exempt")
    refused = host.run("wake", sleeper.pid, status=3)
    assert f"process {sleeper.pid}: " in refused.err and "64 MiB stayed away" in refused.out
    wanted = rf"{sleeper.pid} +waiting .* fixed: {exempt.pid} puppet\n"
    eventually(lambda: re.search(wanted, host.run("top", "--count", 1).out))
    assert re.search(rf"{exempt.pid} +exempt ", host.run("stats").out)
    exempt.finish()
    eventually(lambda: swap_of(host, sleeper.pid)["state"] == "on_card")


def test_the_command_waits_while_the_process_lives_or_until_its_timeout(host):
    slow = host.publish(swap={"state": "leaving"})
    assert "still be moving" in host.run("sleep", slow.pid, "--timeout", "50ms", status=3).err
    line = [BUILD / "devpool", "sleep", str(slow.pid)]
    how = {"env": environment(DEVPOOL_DIR=str(host.directory)), "stdout": subprocess.DEVNULL}
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **how) as command:
        assert f"waiting for process {slow.pid}" in command.stderr.readline()
        slow.kill()
        assert "has ended" in command.stderr.read() and command.wait() == 3


def test_swaps_are_events_and_metrics_but_no_failures(host):
    first = holder(host, 80)
    second = holder(host, 80)
    host.run("wake", first.pid)
    events = host.run("events", "--json", first.pid).json["events"]
    assert [event["kind"] for event in events] == ["swap_out", "swap_in"]
    out, back = events
    assert (out["other_pid"], out["other_name"], out["device"]) == (second.pid, "puppet", "sim:0")
    assert out["moved_bytes"] == back["moved_bytes"] >= 60 * MIB
    text = host.run("events", first.pid).out
    assert re.search(rf"swap out .*\n.*\n.* left in .*for process {second.pid} \(puppet\)", text)
    assert "came back" in text and "OUT OF MEMORY" not in text
    assert host.run("events", "--json", "--out-of-memory").json["events"] == []

    metrics = host.run("stats", "--prometheus").out
    assert re.search(rf'^devpool_swaps_in_total{{pid="{first.pid}".*}} 1$', metrics, re.M)
    assert re.search(r"^devpool_out_of_memory_total{.*} 0$", metrics, re.M)
    assert "last_out_of_memory" not in metrics
    facts = dict(host.run("report", first.pid, "--json").json["sections"][-1]["facts"])
    assert (facts["State"], facts["Swaps out"]) == ("on the card", "1")


def test_swaps_push_no_other_event_out_of_the_log(host):
    victim = host.start(DEVPOOL_GPU_LIMIT="10M").do("weights 1")
    assert victim.ask(f"weights {GIB}") == 1
    victim.finish()
    host.start().do(*(f"swapped {size}" for size in range(3 * RING)))
    refusal, end, *swaps = host.run("events", "--json").json["events"]
    assert (refusal["kind"], end["kind"]) == ("out_of_memory", "exit")
    assert [event["moved_bytes"] for event in swaps] == list(range(2 * RING, 3 * RING))

    # What is left is the whole log of a version that knows no swaps.
    (log,) = host.directory.glob("devpool-events.*")
    os.truncate(log, (1 + 2 * RING) * 2048)
    assert host.run("events", "--json").json["events"] == [refusal, end]


def waiter(host, cause, blocker=0):
    sizes = {f"{key}_bytes": 999 * GIB for key in ("movable", "fixed", "away")}
    swap = {"state": "waiting", "waits_for": cause, "blocker_pid": blocker, "swaps_out": 123456}
    swap |= sizes | {"swap_ms": 99_900, "wait_ms": 123_456_789}
    return host.publish(swap=swap, scopes=[{"scope": "sim:0", "uuid": CARD}])


def test_the_largest_outsider_on_the_waiter_s_card_is_named(host):
    if not (NVML / "libnvidia-ml.so.1").exists():
        pytest.skip("`make check` builds the stand-in for NVML")
    blocked, member = waiter(host, "outsider"), host.publish(swap={"state": "on_card"})
    small, large, elsewhere = (host.publish(name=name) for name in ("small", "large", "far"))
    uses = [(1, member, 40), (1, small, 5), (1, large, 9), (0, elsewhere, 70)]
    listed = " ".join(f"C {gpu} {who.pid} {size * GIB}" for gpu, who, size in uses)
    nvml = {"LD_LIBRARY_PATH": str(NVML), "NVML_PROCESSES": listed}
    for target in ([], [blocked.pid]):
        assert (
            f"outsider: {large.pid} large\n" in host.run("top", "--count", 1, *target, **nvml).out
        )
    assert " outsider\n" in host.run("stats", NVML_INIT_ERROR="18", **nvml).out


def test_top_names_the_blocker_within_80_columns(host):
    blocker = host.publish(name="python3" + NASTY.replace("\udcff", ""), swap={"state": "on_card"})
    waiter(host, "stopped", blocker.pid)
    waiter(host, "host")
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    variables = environment(DEVPOOL_DIR=str(host.directory), NO_COLOR="1")
    subprocess.run(
        [BUILD / "devpool", "top", "--count=1"], stdout=theirs, env=variables, check=True
    )
    os.close(theirs)
    data = b""
    with contextlib.suppress(OSError):  # the end of a terminal's output
        while part := os.read(ours, 4096):
            data += part
    os.close(ours)
    text = data.decode()
    assert max(map(len, text.splitlines())) <= 80 and "\x1b" not in text
    assert re.search(rf"999G +123456 +99.9s +34h +stopped: {blocker.pid} pyth", text)
    assert "host memory" in text and re.search(rf"{blocker.pid} +on card ", text)


def test_metrics_of_a_waiting_process(host):
    waiter(host, "busy", 7)
    text = host.run("stats", "--prometheus").out
    assert re.search(r'^devpool_swap_state{.*state="waiting"} 1$', text, re.M)
    assert re.search(r'^devpool_swap_waiting{.*cause="busy"} 1$', text, re.M)
    assert re.search(r"^devpool_swap_wait_seconds_total{.*} 123456.789$", text, re.M)
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
