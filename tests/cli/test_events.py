"""What a process that ran out of memory leaves: its message, its snapshot and its events."""

import fcntl
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from command import BUILD, MIB, NASTY, devpool, environment, eventually
from conftest import PUPPET, Host

GROUP = {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "1G"}
SMALL = {"DEVPOOL_GPU_LIMIT": "100M"}
OUT_OF_MEMORY = 1
SLOT, RING = 2048, 512


@pytest.fixture(autouse=True)
def quick_exits(monkeypatch):
    monkeypatch.setenv("TSAN_OPTIONS", os.environ.get("TSAN_OPTIONS", "") + " atexit_sleep_ms=0")


def events(host, *flags):
    return host.run("events", "--json", *flags).json["events"]


def refusals(host):
    return events(host, "--out-of-memory")


def refuse(puppet, size=200 * MIB):
    assert puppet.ask(f"weights {size}") == OUT_OF_MEMORY
    return puppet


def log_of(host):
    (path,) = host.directory.glob("devpool-events.*")
    return path


def series(host, name):
    text = host.run("stats", "--prometheus").out
    return dict(re.findall(rf"^devpool_{name}{{(.*)}} (\d+)$", text, re.M))


def test_a_refusal_and_a_peak_outlive_the_process(host):
    began = time.time()
    holder = host.start(**GROUP).do(f"weights {600 * MIB}")
    job = host.start(**GROUP, SLURM_JOB_ID="77").do(f"weights {100 * MIB}", f"weights {50 * MIB}")
    refuse(job.do("free"), 500 * MIB).finish()
    refusal, end = events(host)
    for event in (refusal, end):
        assert (event["pid"], event["uid"], event["device"]) == (job.pid, os.geteuid(), "sim:0")
        assert (event["slurm_job"], event["group"]) == ("77", "team")
        assert event["command"] == f"{PUPPET} sim:0"
        assert began - 1 < event["time_ms"] / 1000 < time.time()
    assert (refusal["kind"], refusal["requested_bytes"]) == ("out_of_memory", 500 * MIB)
    limit = refusal["limit"]
    assert (limit["limit_bytes"], limit["group"]) == (1 << 30, "team")
    assert limit["held_bytes"] == 600 * MIB + refusal["held_bytes"]
    assert limit["source"] == "DEVPOOL_GROUP_GPU_LIMIT" and "500 MiB" in refusal["error"]
    (other,) = refusal["other_holders"]
    assert other == {"pid": holder.pid, "name": "puppet", "held_bytes": 600 * MIB}
    assert (end["kind"], end["peak_reserved_bytes"], end["abrupt"]) == ("exit", 150 * MIB, False)
    text = host.run("events").out
    assert f"600 MiB held by process {holder.pid} (puppet)" in text and "job 77" in text
    assert "limit of 1 GiB on sim:0 of group team" in text and "peak was 150 MiB" in text


def test_a_full_device_is_not_blamed_on_a_limit(host):
    refuse(host.start(DEVPOOL_SIM_MEMORY="100M"))
    assert refusals(host)[0]["limit"] is None
    assert "by the device" in host.run("events").out


def test_a_context_that_does_not_fit_is_logged(host):
    variables = SMALL | {"DEVPOOL_DIR": str(host.directory), "DEVPOOL_CONTEXT_CHARGE": "500M"}
    host.start()
    subprocess.run([PUPPET, "sim:0"], env=environment(**variables), input=b"", check=True)
    (refusal,) = refusals(host)
    assert refusal["requested_bytes"] == 500 * MIB and "for the context" in refusal["error"]


def test_filters(host):
    assert "No such event" in host.run("events").out
    first = refuse(host.start(**SMALL, SLURM_JOB_ID="1"))
    second = refuse(host.start(**SMALL, SLURM_JOB_ID="2"))
    user = events(host)[0]["user"]
    for flags, wanted in [
        ([first.pid], [first]),
        (["--job", 2], [second]),
        (["--user", user, "--since", "1h"], [first, second]),
        (["--user", os.geteuid()], [first, second]),
        (["--user", "nobody-at-all"], []),
        (["--since", "1ms"], []),
        (["--since", "7d"], [first, second]),
        (["--since", "48 H"], [first, second]),
    ]:
        assert [e["pid"] for e in events(host, *flags)] == [puppet.pid for puppet in wanted]
    assert "not a PID" in host.run("events", "train", status=2).err


@pytest.mark.parametrize("finder", ["command", "process"])
def test_a_killed_process_leaves_its_peak_once(host, finder):
    puppet = host.start().do(f"weights {64 * MIB}")
    host.pool(puppet)
    puppet.kill()
    if finder == "process":
        host.start().finish()
        assert log_of(host)
    for _ in range(2):
        (end,) = events(host)
        assert (end["pid"], end["peak_reserved_bytes"]) == (puppet.pid, 64 * MIB) and end["abrupt"]


def test_a_process_that_aborts_at_a_refusal_leaves_its_peak(host):
    refuse(host.start(**SMALL).do(f"weights {64 * MIB}")).kill()
    assert [event.get("peak_reserved_bytes") for event in events(host)] == [None, 64 * MIB]


def test_a_search_for_a_batch_size_floods_nothing_and_is_counted(host):
    victim = refuse(host.start(**SMALL))
    prober = host.start(**SMALL)
    for extra in range(2 * RING):
        refuse(prober, 200 * MIB + extra)
    first, *probes = refusals(host)
    assert first["pid"] == victim.pid and len(probes) == 8
    assert sum(event["refusals"] for event in probes) == 2 * RING
    assert probes[-1]["requested_bytes"] == 200 * MIB + 2 * RING - 1
    assert list(series(host, "out_of_memory_total").values()) == [str(2 * RING + 1)]


def test_the_log_is_bounded_and_writers_lose_nothing_to_each_other(host):
    def crowd(count, size):
        lines = f"weights {size}\n".encode() * 8
        puppets = [host.start(**SMALL) for _ in range(count)]
        for puppet in puppets:
            os.write(puppet.process.stdin.fileno(), lines)
        for puppet in puppets:
            puppet.finish()

    crowd(32, 200 * MIB)
    assert len(refusals(host)) == 256
    crowd(40, 300 * MIB)
    sizes = [event["requested_bytes"] // MIB for event in refusals(host)]
    assert sizes == [200] * (RING - 320) + [300] * 320
    assert log_of(host).stat().st_size <= (2 * RING + 1) * SLOT
    assert list(series(host, "out_of_memory_total").values()) == ["576"]


def test_a_writer_that_is_stopped_holds_nobody_up(host):
    puppet = refuse(host.start(**SMALL))
    with log_of(host).open("r+b") as log:
        fcntl.lockf(log, fcntl.LOCK_EX, 1, (1 + 2 * 2) * SLOT)  # the next refusal's slot
        refuse(puppet)
    assert len(refusals(host)) == 2


def test_damage_loses_only_the_damaged_events(host):
    draw = random.Random(1)
    refuse(refuse(host.start(**SMALL), 200 * MIB), 201 * MIB)
    with log_of(host).open("r+b") as log:
        log.write(draw.randbytes(3 * SLOT + 100))  # the header, and part of the first event
    refuse(host.start(**SMALL), 202 * MIB)
    assert [event["requested_bytes"] // MIB for event in refusals(host)] == [201, 202]
    for size in (5 * SLOT + 9, 13, 0):
        os.truncate(log_of(host), size)
        host.run("stats", "--prometheus")
        newest = refuse(host.start(**SMALL))
        assert refusals(host)[-1]["pid"] == newest.pid


def test_a_planted_log_is_left_alone(host, tmp_path):
    (tmp_path / "precious").write_text("kept")
    (host.directory / f"devpool-events.u{os.geteuid()}.v1").symlink_to(tmp_path / "precious")
    log = refuse(host.start(**SMALL, DEVPOOL_LOG="info").do("weights 1")).finish()
    assert "out of memory" in log and (tmp_path / "precious").read_text() == "kept"
    assert "it is a link" in host.run("events").err


def test_a_limit_on_file_sizes_kills_nobody(host):
    how = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))}
    assert refuse(host.start(how=how, **SMALL).do("weights 1")).finish() == ""


def test_a_process_that_does_not_publish_logs_nothing(host):
    refuse(host.start(DEVPOOL_PUBLISH="off", **SMALL).do("weights 1")).finish()
    assert list(host.directory.iterdir()) == []


def test_text_stays_text(host, tmp_path):
    program = tmp_path / NASTY.replace("/", "")
    program.symlink_to(PUPPET)
    refuse(host.start(program=program, SLURM_JOB_ID=NASTY, **SMALL).do("weights 1")).finish()
    assert events(host)[0]["command"] == f"{program} sim:0".replace("\udcff", "?")
    text = host.run("events").out
    assert "onerror" in text and not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffd]", text)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_users_have_their_own_logs_and_a_unix_group_shares_one():
    with tempfile.TemporaryDirectory() as name:
        host = Host(Path(name))
        host.directory.chmod(0o1777)
        program, command = (shutil.copy(path, name) for path in (PUPPET, BUILD / "devpool"))
        users = [{"user": uid, "group": uid, "extra_groups": [60100]} for uid in (60001, 60002)]
        try:
            killed = host.start(program=program, how=users[0]).do("weights 1")
            host.pool(killed)
            killed.kill()
            assert [e["uid"] for e in events(host)] == [60001]  # root has made this user's log
            for how in users:
                for team in ({}, {"DEVPOOL_UNIX_GROUP": "60100"}):
                    refuse(host.start(program=program, how=how, **SMALL, **team)).finish()
        finally:
            for puppet in host.puppets:
                puppet.kill()
        line = [command, "events", "--out-of-memory", "--json"]
        seen = subprocess.check_output(line, env=environment(DEVPOOL_DIR=name), **users[0])
        assert [event["uid"] for event in json.loads(seen)["events"]] == [60001, 60001, 60002]
        assert series(host, "out_of_memory_total") == {
            'owner="u60001",user="60001"': "1",
            'owner="u60002",user="60002"': "1",
            'owner="g60100",user=""': "2",
        }


def error_of(host, *lines, **variables):
    refuse(host.start(**SMALL, **variables).do(*lines))
    return refusals(host)[-1]["error"]


def test_the_error_names_the_largest_owners(host):
    def take(*sizes):
        return [f"weights {size * MIB}" for size in sizes]

    assert "owners" not in error_of(host, *take(10))
    lines = ["push a", *take(4), "push kv", *take(10, 20), "push gone", *take(40), "free"]
    assert error_of(host, *lines).endswith('owners: 30 MiB tagged "kv", 4 MiB tagged "a"')
    lines = ["script", *take(10, 20), "push kv", *take(8)]
    assert error_of(host, *lines, DEVPOOL_STACKS="on").endswith(
        'owners: 30 MiB at forward (model.py:12), 8 MiB tagged "kv"'
    )
    native = error_of(host, *take(10, 20), f"cache {40 * MIB}", DEVPOOL_STACKS="on")
    assert re.search(r"owners: 40 MiB at puppet\+0x\w+ < .*, 30 MiB at puppet\+0x", native)
    long_tags = [line for c in "abcd" for line in (f"push {c * 127}", *take(2))]
    assert error_of(host, *long_tags).endswith('"')


def test_the_error_leaves_out_what_is_zero(host):
    assert error_of(host).endswith("The pool holds nothing")
    error = error_of(host, f"weights {10 * MIB}")
    assert "10 MiB" in error.partition("The pool holds")[2] and " 0 B" not in error


def test_a_snapshot_has_what_the_other_members_held(host, tmp_path):
    others = [host.start(**GROUP).do(f"weights {size * MIB}") for size in (200, 600)]
    job = host.start(**GROUP, DEVPOOL_SNAPSHOT=str(tmp_path / "job.json"))
    refuse(job.do(f"weights {100 * MIB}"))
    snapshot = json.loads((tmp_path / f"job.{job.pid}.oom.json").read_text())
    (group,) = snapshot["groups"]
    assert (snapshot["format_version"], group["name"], group["scope"]) == (1, "team", "sim:0")
    assert [group[f"{key}_bytes"] // MIB for key in ("limit", "own", "others")] == [1024, 100, 800]
    assert group["refused"] and "command" not in snapshot
    held = [(member["pid"], member["held_bytes"] // MIB) for member in group["members"]]
    assert held == [(others[1].pid, 600), (others[0].pid, 200)]


def test_a_process_says_that_it_is_waiting(host):
    def is_waiting():
        return host.run("stats", patient.pid, "--json").json["processes"][0]["waiting"]

    holder = host.start(**GROUP).do(f"weights {600 * MIB}")
    patient = host.start(**GROUP, DEVPOOL_WAIT="1m")
    assert not is_waiting()
    os.write(patient.process.stdin.fileno(), f"weights {600 * MIB}\n".encode())
    eventually(is_waiting)
    holder.finish()
    assert patient.process.stdout.readline() == b"0\n" and not is_waiting()
    assert refusals(host) == []


def test_a_process_that_is_stopped_at_once_is_listed(host):
    for _ in range(10):
        os.kill(host.start().pid, signal.SIGSTOP)
    listed = {p["pid"]: len(p["pools"]) for p in host.run("stats", "--json").json["processes"]}
    assert listed == {puppet.pid: 1 for puppet in host.puppets}


def test_tags_that_are_written_alike_are_one_series(host):
    puppet = host.start()
    for power, tag in enumerate(["a\udcfe", "a\udcff", "a?", "\x01", "\\x01"]):
        puppet.do(f"push {tag}", f"weights {1 << power}")
    text = host.run("stats", "--prometheus").out
    found = re.findall(r'^devpool_tag_live_bytes.*tag="(.*)"} (\d+)$', text, re.M)
    assert found == [("a?", "7"), ("\\\\x01", "24")]


@pytest.mark.parametrize("target", ["11095", "11095.0badcafe"])
def test_a_limit_without_a_size_says_so(target):
    assert "the size is missing" in devpool("limit", target, status=2).err
