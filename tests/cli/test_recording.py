"""Traces, snapshots and `devpool leaks`."""

import gzip
import json
import re
import shutil

import pytest
from command import MIB, NASTY, ROOT, devpool, eventually
from conftest import PUPPET

STORED = ROOT / "tests/cli/snapshot-1.json"


def replayed(path):
    return devpool("replay", path, "--device", "sim:0", "--json")


def test_a_trace_of_many_threads_replays_to_the_same_peak(host, tmp_path):
    puppet = host.start(DEVPOOL_TRACE=str(tmp_path / "job.csv"))
    puppet.do("weights 1000", "cache 77", "churn", "pinned 5", "tidy")
    assert puppet.ask(f"weights {1 << 50}") == 1
    pool = host.pool(puppet)
    puppet.finish()
    path = tmp_path / f"job.{puppet.pid}.sim0.csv"
    report = replayed(path).json
    assert report["peak_live_bytes"] == pool["peak_live_bytes"]
    assert report["events"] == 2 * pool["allocations"] and report["failed_allocations"] == 1
    assert not (report["truncated"] or report["unknown_frees"] or report["blocks_left_live"])
    header, row = path.read_text().splitlines()[:2]
    assert header == "Thread,Time,Action,Pointer,Size,Stream"
    assert re.fullmatch(rf"{puppet.pid},\d\d:\d\d:\d\d\.\d{{6}},allocate,0x\w+,1000,0x0", row)
    assert replayed(tmp_path / f"job.{puppet.pid}.pinned.csv").json["peak_live_bytes"] == 5


def test_the_trace_of_a_killed_process_is_read_with_a_warning(host, tmp_path):
    puppet = host.start(DEVPOOL_TRACE=str(tmp_path / "job")).do("weights 1000")
    path = tmp_path / f"job.{puppet.pid}.sim0"
    eventually(lambda: path.exists() and ",1000," in path.read_text())
    puppet.kill()
    outcome = replayed(path)
    assert outcome.json["peak_live_bytes"] == 1000 and "cut short" in outcome.err


def test_a_forked_child_has_a_trace_of_its_own(host, tmp_path):
    puppet = host.start("cpu", DEVPOOL_TRACE=str(tmp_path / "job.csv")).do("weights 1000")
    puppet.do("fork", "weights 7").finish()
    (path,) = set(tmp_path.glob("job.*")) - {tmp_path / f"job.{puppet.pid}.cpu.csv"}
    assert replayed(path).json["peak_live_bytes"] == 7


def test_files_that_cannot_be_written_stop_nothing(host):
    puppet = host.start(DEVPOOL_TRACE="/nowhere/a.csv", DEVPOOL_SNAPSHOT="/nowhere/a.json")
    log = puppet.do("weights 1").finish()
    assert log.count("DEVPOOL_TRACE") == log.count("DEVPOOL_SNAPSHOT") == 1


def sites(*paths):
    return devpool("leaks", *paths, "--json").json["sites"]


def test_leaks_at_exit_are_ranked_with_function_names(host, tmp_path):
    puppet = host.start(DEVPOOL_STACKS="on", DEVPOOL_SNAPSHOT=str(tmp_path / "job.json"))
    puppet.do("cache 100", "weights 3000", "weights 4000", "cache 9", "free", "script", "cache 5")
    puppet.finish()
    path = tmp_path / f"job.{puppet.pid}.exit.json"
    weights, cache, script = sites(path)
    assert (weights["live_bytes"], weights["live_blocks"], cache["live_bytes"]) == (7000, 2, 100)
    assert [frame.split()[0] for frame in weights["stack"][:2]] == ["make_tensor", "load_weights"]
    line = int(re.fullmatch(r"grow_cache \(puppet.c:(\d+)\)", cache["stack"][0])[1])
    source = (ROOT / "tests/service/puppet.c").read_text().splitlines()
    assert "devpool_pool_alloc_aligned" in source[line - 1]
    assert script["stack"] == ["forward (model.py:12)", "train (main.py:3)"]
    assert re.search(r"1\. 6.84 KiB in 2 blocks on sim:0\n +make_t", devpool("leaks", path).out)


def test_what_exit_handlers_free_is_no_leak(host, tmp_path):
    puppet = host.start(DEVPOOL_SNAPSHOT=str(tmp_path / "job.json")).do("weights 1", "tidy")
    puppet.finish()
    assert sites(tmp_path / f"job.{puppet.pid}.exit.json") == []


def test_a_snapshot_is_written_when_memory_runs_out(host, tmp_path):
    path = str(tmp_path / "job.json")
    puppet = host.start(DEVPOOL_SNAPSHOT=path, DEVPOOL_SNAPSHOT_WHEN="oom", DEVPOOL_GPU_LIMIT="8M")
    puppet.do(f"push {NASTY}", f"weights {6 * MIB}")
    assert [puppet.ask(f"weights {size * MIB}") for size in (4, 5)] == [1, 1]
    puppet.finish()
    (path,) = tmp_path.glob("job.*")
    snapshot = json.loads(path.read_text())
    assert (snapshot["format_version"], snapshot["reason"]) == (1, "oom")
    assert "asked for 5 MiB" in snapshot["error"]
    assert sites(path)[0]["tag"] == NASTY.replace("\udcff", "?")
    assert "\x1b" not in devpool("leaks", path).out


def test_two_snapshots_are_compared_even_from_two_runs(host, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    host.start(DEVPOOL_STACKS="4").do("weights 900", "cache 10", f"snapshot {first}")
    puppet = host.start(DEVPOOL_STACKS="4").do("weights 900", "cache 10", "cache 30")
    host.run("snapshot", puppet.pid, "--output", second)
    (site,) = sites(first, second)
    assert (site["change_bytes"], site["change_blocks"], site["live_bytes"]) == (30, 1, 40)
    assert site["stack"][0].startswith("grow_cache")
    assert "-30 B (blocks: -1), now 10 B in 1 block " in devpool("leaks", second, first).out


def test_a_rebuilt_program_lends_no_wrong_names(host, tmp_path):
    program, path = shutil.copy(PUPPET, tmp_path), tmp_path / "a.json"
    host.start(program=program, DEVPOOL_STACKS="on").do("cache 1", f"snapshot {path}").finish()
    shutil.copy(shutil.which("sh"), program)
    outcome = devpool("leaks", path)
    assert "has changed" in outcome.err and "? (puppet+0x" in outcome.out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_snapshot_still_opens_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(json.loads(STORED.read_text()), indent=2).replace("\n", "\r\n")
    path = tmp_path / "saved.gz"
    path.write_bytes(gzip.compress(text.encode(encoding)))
    assert [(s["tag"], s["live_bytes"]) for s in sites(path)] == [("weights", 3 * MIB), (None, 100)]
    assert len(devpool("report", path, "--json").json["sections"][0]["owners"]) == 2


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format_version":1', '"format_version":2', "format_version 1"),
        ("devpool-snapshot", "other", "not a snapshot"),
        ('"site":0', '"site":9', "site is not among"),
        ('"size":256', '"size":-1', "its size"),
        ('"size":256', f'"size":{2**63 - 1}', "its size"),
        ('"requested":100', '"requested":"100"', "requested size"),
        ('"address":"0x', '"address":"z', "address"),
        ('"blocks"', '"b"', "no blocks"),
        ("]}\n", "", "line"),
        ("{", "Thread,Time", "not a JSON object"),
    ],
)
def test_a_bad_snapshot_names_its_fault(old, new, cause):
    text = STORED.read_text()
    assert cause in devpool("leaks", "-", stdin=text.replace(old, new), status=2).err
