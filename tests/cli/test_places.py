"""Memory that is asleep or on the host, as the command shows it."""

import json
import re
import shutil
import subprocess

import pytest
from command import HEADER, MIB, NASTY, devpool, replay, row
from test_report import in_browser

CONTROLS = "[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffd]"
NAME = NASTY.replace("\udcff", "?")
SPIKE = HEADER + "".join(
    [row("allocate", 1, 40 * MIB), row("allocate", 2, 24 * MIB), row("free", 2, 24 * MIB)]
)


@pytest.fixture
def spread(host):
    """64 MiB asleep, 32 offloaded, 20 on the card and 8 overflowed."""
    puppet = host.start(DEVPOOL_GPU_LIMIT="100M", DEVPOOL_OVERFLOW="1G")
    puppet.do(f"region {NASTY}", f"weights {64 * MIB}", "leave", f"sleep {NASTY}")
    puppet.do("region adam", f"weights {32 * MIB}", "leave", "offload adam", f"weights {20 * MIB}")
    host.run("limit", puppet.pid, "20M")
    return puppet.do(f"weights {8 * MIB}")


def test_stats_show_places_and_regions(host, spread):
    pool = host.pool(spread)
    keys = ("live", "reserved", "asleep", "host", "overflow")
    assert [pool[f"{key}_bytes"] // MIB for key in keys] == [124, 20, 64, 40, 8]
    text = host.run("stats").out
    assert re.search(rf"HOST COPY\n *{spread.pid} +sim:0 +64 MiB +40 MiB +8 MiB +8 MiB ", text)
    assert re.search(r"asleep +64 MiB +0 B +64 MiB +0 B +</script>", text)
    assert re.search(r"offloaded +32 MiB +0 B +0 B +32 MiB +adam\n", text)
    assert not re.search(CONTROLS, text) and "SWAP" not in text


def test_a_process_that_uses_none_of_it_gets_no_more_tables(host):
    host.start().do(f"weights {MIB}")
    assert not re.search("ASLEEP|REGION|SWAP", host.run("stats").out)
    assert not re.search("devpool_(swap|region)", host.run("stats", "--prometheus").out)


def test_a_process_of_an_older_version_is_shown_as_before(host):
    pool = {"device": "gpu:0", "live_bytes": MIB, "reserved_bytes": 2 * MIB}
    old = host.publish(pools=[pool])
    text = host.run("stats").out
    assert re.search(rf"{old.pid} +gpu:0 +1 MiB", text) and "ASLEEP" not in text
    assert host.run("stats", "--json").json["processes"][0]["swap"] is None
    assert "asleep" not in host.run("stats", "--prometheus").out
    assert "--swap" in host.run("sleep", old.pid, status=2).err


def test_metrics(host, spread):
    text = host.run("stats", "--prometheus").out
    for name, size in (("asleep", 64), ("host", 40), ("overflow", 8), ("peak_overflow", 8)):
        assert re.search(rf"^devpool_{name}_bytes{{.*}} {size * MIB}$", text, re.M)
    assert re.search(rf'^devpool_region_host_bytes{{.*region="adam"}} {32 * MIB}$', text, re.M)
    assert not re.search(CONTROLS, text)
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)


def test_leaks_say_where_the_blocks_are(host, spread, tmp_path):
    report = host.run("leaks", spread.pid, "--json").json
    assert (report["asleep_bytes"], report["host_bytes"]) == (64 * MIB, 40 * MIB)
    places = {s["tag"]: (s["asleep_bytes"] // MIB, s["host_bytes"] // MIB) for s in report["sites"]}
    assert places == {NAME: (64, 0), "adam": (0, 32), None: (0, 8)}
    text = host.run("leaks", spread.pid).out
    assert "124 MiB in 4 blocks (64 MiB asleep, 40 MiB on the host)." in text
    assert "1 block (64 MiB asleep) on" in text and "1 block (32 MiB on the host) on" in text

    host.run("snapshot", spread.pid, "--output", tmp_path / "before.json")
    host.run("limit", spread.pid, "none")
    spread.do(f"wake {NASTY}")
    change = host.run("leaks", tmp_path / "before.json", spread.pid, "--json").json
    assert (change["asleep_bytes"], change["change_bytes"]) == (0, 0)


def test_a_report_has_the_places(host, spread):
    (section,) = host.run("report", spread.pid, "--json").json["sections"]
    facts = dict(section["facts"])
    assert [facts[key] for key in ("Asleep", "On the host")] == ["64 MiB", "40 MiB"]
    regions = [(region["name"], region["state"]) for region in section["regions"]]
    assert regions == [(NAME, "asleep"), ("adam", "offloaded")]
    assert [sum(piece[i] for piece in section["map"]["pieces"]) // MIB for i in (6, 7)] == [64, 40]
    assert section["owners"][0]["asleep_bytes"] == 64 * MIB


def test_a_region_s_name_stays_text_in_a_browser(host, spread, tmp_path):
    found = in_browser(host.run("report", spread.pid, "--output", "-").out, tmp_path)
    assert found["foreign"] == 0 and re.search(r"Regions\n.*\n</script>.*\tasleep\t", found["text"])
    assert "beyond what the card held" in found["text"] and "Thin blocks" in found["text"]
    assert found["live"] <= found["reserved"]


def test_a_report_of_many_regions_stays_small(tmp_path):
    regions = [{"name": str(i), "state": "awake", "live_bytes": i} for i in range(1000)]
    pool = {"blocks": [], "regions": [*regions, 7]}
    path = tmp_path / "many.json"
    path.write_text(
        json.dumps({"format": "devpool-snapshot", "format_version": 1, "pools": [pool]})
    )
    model = devpool("report", path, "--json").json
    assert [r["live_bytes"] for r in model["sections"][0]["regions"]] == list(range(999, 935, -1))
    assert "64 largest" in model["notes"][-1]


def test_a_replay_says_how_much_overflows():
    assert replay(SPIKE).json["peak_overflow_bytes"] == 0
    by_flag = replay(SPIKE, "--limit", "40M", "--overflow", "1G", "--verify").json
    by_variable = replay(SPIKE, "--limit", "40M", DEVPOOL_OVERFLOW="1G").json
    for result in (by_flag, by_variable):
        assert (result["peak_reserved_bytes"], result["peak_overflow_bytes"]) == (
            40 * MIB,
            24 * MIB,
        )
        assert result["needed_overflow_bytes"] is None
    line = ("replay", "-", "--device", "sim:0", "--limit", "40M", "--overflow", "1G")
    assert re.search(r"peak overflow +24 MiB", devpool(*line, stdin=SPIKE).out)
    replay(SPIKE, "--limit", "40M", "--overflow", "off", status=1, DEVPOOL_OVERFLOW="1G")


@pytest.mark.parametrize("given", ["off", "4M"])
def test_a_replay_that_runs_out_says_what_overflow_would_do(given):
    assert replay(SPIKE, "--limit", "48M", "--overflow", given, status=1).json["out_of_memory"]
    line = ("replay", "-", "--device", "sim:0", "--limit", "48M", "--overflow")
    error = devpool(*line, given, stdin=SPIKE, status=1).err
    (enough,) = re.findall(r"would finish with --overflow (\d+)M", error)
    assert "warning" not in error and 16 <= int(enough) <= 24
    devpool(*line, f"{enough}M", stdin=SPIKE)
    devpool(*line, f"{int(enough) - 2}M", stdin=SPIKE, status=1)


def test_an_inherited_overflow_fools_neither_the_search_nor_the_report():
    found = replay(SPIKE, "--find-limit", DEVPOOL_OVERFLOW="1G").json
    assert (found["tightest_limit_bytes"], found["peak_overflow_bytes"]) == (64 * MIB, 0)
    drawn = devpool("report", "-", "--json", "--limit", "40M", stdin=SPIKE, DEVPOOL_OVERFLOW="1G")
    assert "does not fit" in drawn.err


def test_overflow_needs_a_card():
    assert "needs a card" in replay(SPIKE, "--device", "cpu", "--overflow", "1G", status=2).err
