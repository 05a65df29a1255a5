"""`devpool stats`, `top`, `limit` and `trim`, on running processes."""

import json
import os
import pty
import random
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from command import BUILD, MIB, NASTY, environment, eventually
from conftest import PUPPET, Host

GROUP = {"DEVPOOL_GROUP": "Team.1", "DEVPOOL_GROUP_GPU_LIMIT": "1G"}
OUT_OF_MEMORY = 1
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def stop(puppet):
    os.kill(puppet.pid, signal.SIGSTOP)
    os.waitpid(puppet.pid, os.WUNTRACED)


def test_figures(host):
    puppet = host.start(DEVPOOL_GPU_LIMIT="100M", DEVPOOL_CONTEXT_CHARGE="10M", SLURM_JOB_ID="77")
    puppet.do("push a", f"weights {30 * MIB}", "pop", f"weights {8 * MIB}", "free", "weights 1000")
    puppet.do("tag b", "upload 4096")
    assert puppet.ask(f"weights {70 * MIB}") == OUT_OF_MEMORY
    (process,) = host.run("stats", "--json").json["processes"]
    assert (process["pid"], process["name"], process["slurm_job"]) == (puppet.pid, "puppet", "77")
    (pool,) = process["pools"]
    assert (pool["device"], pool["limit_bytes"], pool["failures"]) == ("sim:0", 100 * MIB, 1)
    assert (pool["live_bytes"], pool["peak_live_bytes"]) == (30 * MIB + 1000, 38 * MIB)
    assert 32 * MIB <= pool["reserved_bytes"] <= pool["peak_reserved_bytes"] == 40 * MIB
    assert pool["context_bytes"] == 10 * MIB
    assert {t["tag"]: t["live_bytes"] for t in pool["tags"]} == {"a": 30 * MIB, "b": 1000}
    live = {b["from_bytes"]: b["live_bytes"] for b in pool["buckets"] if b["live_blocks"]}
    assert live == {512: 1000, 16 * MIB: 30 * MIB}
    eventually(lambda: host.pool(puppet)["stranded_bytes"] == 2 * MIB - 1024)
    table = host.run("stats", puppet.pid).out
    assert re.search(rf"{puppet.pid} +sim:0 +30.00 MiB +38 MiB .* 100 MiB", table)
    assert re.search(r"CONTEXT.*\n.* 10 MiB", table) and "BUCKET" in table
    assert re.search(r"UPLOADS.*\n.*sim:0 +1 +4 KiB", table)


def test_publishing_can_be_turned_off(host):
    puppet = host.start(DEVPOOL_PUBLISH="off").do("weights 1")
    assert list(host.directory.iterdir()) == []
    assert "DEVPOOL_PUBLISH" in host.run("stats", puppet.pid, status=2).err
    assert host.run("stats", "--json").json["processes"] == []


def test_files_are_private_and_go_with_their_process(host):
    host.start(**GROUP).finish()
    assert list(host.directory.iterdir()) == []
    killed = host.start(**GROUP)
    assert [f.stat().st_mode & 0o777 for f in host.directory.iterdir()] == [0o600] * 2
    killed.kill()
    host.start().kill()
    assert len(list(host.directory.iterdir())) == 1
    assert "No process" in host.run("stats").out
    assert list(host.directory.iterdir()) == []


def test_a_stopped_process_is_shown_as_it_was_and_obeys_later(host):
    puppet = host.start().do(f"weights {4 * MIB}")
    eventually(lambda: host.pool(puppet)["live_bytes"] == 4 * MIB)
    stop(puppet)
    (process,) = host.run("stats", "--json").json["processes"]
    assert not process["responsive"] and process["pools"][0]["live_bytes"] == 4 * MIB
    refused = host.run("limit", puppet.pid, "8M", "--timeout", "100ms", status=3)
    assert "did not answer" in refused.err
    os.kill(puppet.pid, signal.SIGCONT)
    eventually(lambda: host.pool(puppet)["limit_bytes"] == 8 * MIB)


def test_limit_and_trim_a_process(host):
    puppet = host.start().do(f"weights {10 * MIB}", f"weights {90 * MIB}", "free")
    assert host.run("limit", puppet.pid, "40 MiB", "--json").json["released_bytes"] >= 60 * MIB
    assert puppet.ask(f"weights {32 * MIB}") == OUT_OF_MEMORY
    puppet.do(f"weights {30 * MIB}", "free")
    assert "30 MiB was given back" in host.run("trim", puppet.pid).out
    assert host.pool(puppet)["reserved_bytes"] == 10 * MIB
    host.run("limit", puppet.pid, "50%", "--device", "SIM:0")
    assert host.pool(puppet)["limit_bytes"] == 40 << 30
    host.run("limit", puppet.pid, "none")
    puppet.do(f"weights {50 << 30}")
    assert "sim:0" in host.run("limit", puppet.pid, "1G", "--device", "gpu:7", status=2).err


def test_limit_and_trim_a_group(host):
    first, second = (host.start(**GROUP).do(f"weights {400 * MIB}") for _ in range(2))
    first.do("free")
    (group,) = host.run("stats", "--json").json["groups"]
    assert (group["name"], group["members"], group["held_bytes"]) == ("Team.1", 2, 800 * MIB)
    assert host.run("trim", "--group", "Team.1", "--json").json["released_bytes"] == 400 * MIB
    host.run("limit", "--group", "Team.1", "500M", "--device", "sim:0")
    assert first.ask(f"weights {102 * MIB}") == OUT_OF_MEMORY
    host.run("limit", "--group", "Team.1", "5%")
    second.do(f"weights {3 << 30}")
    assert host.pool(first)["limit_bytes"] == 4 << 30
    assert "overrides the variable" in host.start(**GROUP).finish()
    assert "team" in host.run("trim", "--group", "team", status=2).err


def test_a_limit_that_does_not_do_what_it_seems_to_gets_a_warning(host):
    puppet = host.start(DEVPOOL_OUTER_GROUPS="alice/gpu=100M").do(f"weights {10 * MIB}")
    assert host.run("limit", puppet.pid, "50M").err == ""
    for size in ("200M", "none"):
        assert "limit, of 100 MiB, still holds" in host.run("limit", puppet.pid, size).err
    assert host.run("trim", puppet.pid).err == ""
    for target in ([puppet.pid], ["--group", "alice"]):
        assert "holds 10 MiB, so it gets no more" in host.run("limit", *target, "4M").err
        assert "no unit is in bytes" in host.run("limit", *target, "8192").err


def test_text_stays_text(host, tmp_path):
    program = tmp_path / NASTY.replace("/", "")
    program.symlink_to(PUPPET)
    host.start(program=program, SLURM_JOB_ID='1"\n').do(f"push {NASTY}", "weights 1")
    (process,) = host.run("stats", "--json").json["processes"]
    assert process["pools"][0]["tags"][0]["tag"] == NASTY.replace("\udcff", "?")
    for args in (["stats"], ["top", "--count", 2, "--interval", "50ms"], ["stats", "--prometheus"]):
        text = host.run(*args).out
        assert "onerror" in text and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffd]", text)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(host):
    host.start(**GROUP, SLURM_JOB_ID="77").do(f"push {NASTY}", "weights 5", "pinned 1", "upload 1")
    host.start(**GROUP).do("push \x01", "weights 1", "push \x02", "weights 1")
    text = host.run("stats", "--prometheus").out
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    series = [line.rsplit(" ", 1)[0] for line in text.splitlines() if line[0] != "#"]
    assert len(series) == len(set(series))
    labels = 'group="Team.1",slurm_job="77",pool="1",device="sim:0",uuid="SIM-0000'
    assert re.search(rf"^devpool_live_bytes{{.*{labels}.*}} 5$", text, re.M)


def test_a_file_is_rewritten_atomically(host, tmp_path):
    puppet, path = host.start(), tmp_path / "devpool.prom"
    command = [BUILD / "devpool", "stats", "--prometheus", "--output", path, "--interval", "50ms"]
    with subprocess.Popen(command, env=environment(DEVPOOL_DIR=str(host.directory))) as writer:
        try:
            eventually(path.exists)
            with path.open() as earlier:
                puppet.do("weights 12345")
                eventually(lambda: "} 12345\n" in path.read_text())
                assert re.search(r"^devpool_live_bytes.* 0$", earlier.read(), re.M)
        finally:
            writer.terminate()
    assert writer.returncode == 0 and {f.name for f in tmp_path.iterdir()} == {"shm", path.name}


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_top_on_a_terminal(host, no_colour):
    host.start().do("weights 1")
    ours, theirs = pty.openpty()
    variables = environment(DEVPOOL_DIR=str(host.directory), TERM="xterm", NO_COLOR=no_colour)
    shown = b""
    top = subprocess.Popen([BUILD / "devpool", "top"], stdin=theirs, stdout=theirs, env=variables)
    for wanted, key in ((b"puppet", b"b"), (b"BUCKET", b"q"), (b"\x1b[?1049l", b"")):
        while wanted not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, key)
    assert top.wait() == 0 and (b"\x1b[1m" in shown) == (not no_colour)


def test_damage_crashes_nobody(host):
    puppet, draw = host.start(**GROUP).do("weights 1"), random.Random(1)
    for attempt in range(12):
        for path in host.directory.iterdir():
            with path.open("r+b") as file:
                file.seek(draw.choice([0, 8, 12, 16, 64, 512, 520, 600]))
                if attempt % 3:
                    file.write(draw.randbytes(draw.randrange(1, 200)))
                else:
                    file.truncate()
        host.run("stats", "--prometheus")
        puppet.do(f"weights {2 * MIB}")
    eventually(lambda: f"{puppet.pid}  sim:0" in host.run("stats").out)
    assert puppet.ask(f"weights {1010 * MIB}") == OUT_OF_MEMORY


def test_links_and_other_versions_are_left_out(host, tmp_path):
    puppet = host.start()
    stop(puppet)
    (path,) = host.directory.iterdir()
    with path.open("r+b") as file:
        file.seek(8)
        file.write(b"\x63")
    (tmp_path / "precious").write_text("kept")
    (host.directory / f"devpool.u{os.geteuid()}.process.1.1").symlink_to(tmp_path / "precious")
    outcome = host.run("stats", "--json")
    assert outcome.json["processes"] == []
    assert "another version" in outcome.err and "it is a link" in outcome.err
    assert (tmp_path / "precious").read_text() == "kept"


def test_a_missing_directory_is_used_once_it_is_there(host):
    host.directory.rmdir()
    puppet = host.start().do("weights 1")
    assert "DEVPOOL_DIR" in host.run("stats", status=2).err
    host.directory.mkdir()
    eventually(lambda: "puppet" in host.run("stats").out)
    assert "not published" in puppet.finish()


def unshare(*flags):
    if subprocess.run(["unshare", *flags, "true"], capture_output=True).returncode:
        pytest.skip("no namespace can be made")
    return ["unshare", *flags]


def test_a_full_directory_stops_nothing(host):
    fill = 'mount -t tmpfs -o size=4k none "$DEVPOOL_DIR" && echo >"$DEVPOOL_DIR/x" && exec "$@"'
    puppet = host.start(prefix=[*unshare("--mount"), "sh", "-c", fill, "sh"], DEVPOOL_GROUP="g")
    assert "No space left" in puppet.do("weights 1").finish()


def test_processes_in_pid_namespaces_go_by_their_outer_pid(host):
    for _ in range(2):
        host.start(prefix=unshare("--pid", "--fork", "--kill-child"), **GROUP).do("weights 1")
    report = host.run("stats", "--json").json
    assert [p["id"].split(".")[0] for p in report["processes"]] == ["1", "1"]
    assert len({p["pid"] for p in report["processes"]}) == report["groups"][0]["members"] == 2
    host.run("trim", report["processes"][0]["pid"])


def test_a_forked_child_publishes_for_itself(host):
    if "-fsanitize=thread" in (BUILD / "Makefile").read_text():
        pytest.skip("ThreadSanitizer allows no thread after a fork")
    puppet = host.start("cpu").do("weights 1", "fork", f"weights {64 * MIB}")
    processes = host.run("stats", "--json").json["processes"]
    live = {p["pid"] == puppet.pid: p["pools"][0]["live_bytes"] for p in processes}
    assert live == {True: 1, False: 64 * MIB + 1}
    puppet.finish()


@as_root
def test_users_see_their_own_and_their_unix_groups_and_root_sees_all():
    with tempfile.TemporaryDirectory() as name:
        host = Host(Path(name))
        host.directory.chmod(0o1777)
        program, command = (shutil.copy(path, name) for path in (PUPPET, BUILD / "devpool"))
        users = [{"user": uid, "group": uid, "extra_groups": [60100]} for uid in (60001, 60002)]
        team = GROUP | {"DEVPOOL_UNIX_GROUP": "60100"}
        try:
            for how in users:
                host.start(program=program, how=how, **GROUP).do(f"weights {600 * MIB}")
            host.start(program=program, how=users[0], **team).do(f"weights {600 * MIB}")
            mate = host.start(program=program, how=users[1], **team)
            assert mate.ask(f"weights {600 * MIB}") == OUT_OF_MEMORY
            assert len(host.run("stats", "--json").json["processes"]) == 4
            seen = subprocess.check_output(
                [command, "stats", "--json"], env=environment(DEVPOOL_DIR=name), **users[0]
            )
            assert sorted(p["uid"] for p in json.loads(seen)["processes"]) == [60001, 60001, 60002]
            assert "--owner" in host.run("limit", "--group", "Team.1", "2G", status=2).err
            host.run("limit", "--group", "Team.1", "--owner", "g60100", "2G")
            mate.do(f"weights {600 * MIB}")
        finally:
            for puppet in host.puppets:
                puppet.kill()
