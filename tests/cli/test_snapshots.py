"""Snapshots in `devpool leaks` and `report`: of a running process, of a group, and large ones."""

import json
import re
import resource
import subprocess

import pytest
from command import BUILD, MIB, ROOT, devpool, environment

STORED = json.loads((ROOT / "tests/cli/snapshot-1.json").read_text())
GROUP = {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "100M"}


def test_a_pid_stands_for_a_snapshot(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    puppet = host.start().do("push kv", f"weights {4 * MIB}", f"snapshot {tmp_path}/earlier")
    puppet.do("weights 1000")
    (site,) = host.run("leaks", puppet.pid, "--json").json["sites"]
    assert (site["tag"], site["live_bytes"]) == ("kv", 4 * MIB + 1000)
    (process,) = host.run("stats", "--json").json["processes"]
    assert host.run("leaks", "earlier", process["id"], "--json").json["change_bytes"] == 1000
    host.run("report", puppet.pid)
    assert str(4 * MIB + 1000) in (tmp_path / f"{puppet.pid}.html").read_text()
    assert "no process '5000000'" in host.run("report", 5_000_000, status=2).err
    (tmp_path / "earlier").rename(str(puppet.pid))
    assert host.run("leaks", puppet.pid, "--json").json["live_bytes"] == 4 * MIB


def test_the_report_of_a_refusal_draws_the_group_s_other_members(host, tmp_path):
    large, small = (host.start(**GROUP).do(f"weights {size * MIB}") for size in (60, 10))
    puppet = host.start(**GROUP, DEVPOOL_SNAPSHOT=str(tmp_path / "job.json"))
    assert puppet.do(f"weights {20 * MIB}").ask(f"weights {16 * MIB}") == 1
    path = tmp_path / f"job.{puppet.pid}.oom.json"
    (section,) = devpool("report", path, "--json").json["sections"]
    assert section["chart"]["group"] == {"limit_bytes": 100 * MIB, "others_bytes": 70 * MIB}
    assert [(part["name"], part["bytes"] // MIB) for part in section["holders"]["parts"]] == [
        ("This process", 20),
        (f"puppet, process {large.pid}", 60),
        (f"puppet, process {small.pid}", 10),
        ("Left", 10),
    ]
    assert '"team", which refused' in section["holders"]["title"]


def with_blocks(count):
    blocks = [
        {"address": hex(0x7F00_0000_0000 + 512 * i), "size": 512, "requested": 500, "site": 0}
        for i in range(count)
    ]
    pool = STORED["pools"][0] | {"blocks": blocks, "free": [{"address": "0x200", "size": 512}]}
    return STORED | {"pools": [STORED["pools"][0], pool]}


@pytest.mark.parametrize("key", ['"blocks"', '"bl\\u006fcks"'])
def test_text_that_looks_like_a_list_is_left_alone(key):
    snapshot = with_blocks(3) | {"name": '\\"pools":[{"blocks":[{}', "other": [{"free": [{}]}]}
    text = json.dumps(snapshot).replace('"blocks"', key)
    assert devpool("leaks", "-", "--json", stdin=text).json["live_bytes"] == 3 * MIB + 100 + 1500


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"0x7f0000000400"', '"0x7f0000000400" 1', "line {line}"),
        ('"0x7f0000000400"', '"0x7f0000000400", "size": 1', "duplicate"),
        ('"0x7f0000000400"', "4", "pools[1].blocks[2]: its address"),
    ],
)
def test_a_fault_among_the_blocks_is_placed(old, new, cause):
    text = json.dumps(with_blocks(5), indent=1)
    line = text[: text.index(old)].count("\n") + 1
    outcome = devpool("leaks", "-", stdin=text.replace(old, new), status=2)
    assert cause.format(line=line) in outcome.err


def test_reading_takes_a_small_multiple_of_the_file_or_names_the_cause(tmp_path):
    if re.search(r"^SANITIZER_FLAGS = \S", (BUILD / "Makefile").read_text(), re.M):
        pytest.skip("a sanitizer needs its own addresses")
    path = tmp_path / "large.json"
    path.write_text(json.dumps(with_blocks(250_000), separators=(",", ":")))
    size = path.stat().st_size

    def run_within(most):
        return subprocess.run(
            [BUILD / "devpool", "report", path, "--json"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (most, most)),
            capture_output=True,
            env=environment(MALLOC_CONF="retain:false"),
        )

    done = run_within(4 * size + 16 * MIB)
    assert b'"live_blocks": 250000' in done.stdout, done.stderr
    refused = run_within(size)
    assert refused.returncode == 1 and b"refused this command more memory" in refused.stderr
