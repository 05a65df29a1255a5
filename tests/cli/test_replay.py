"""What `devpool replay` does with a trace."""

import pytest
from command import HEADER, MIB, devpool, replay, row

# 96 MiB live at the peak, and 64 MiB left at the end.
LOG = (
    HEADER
    + row("allocate", 0xA000, 32 * MIB)
    + row("allocate", 0xB000, 32 * MIB, 0x10)
    + row("free", 0xA000, 32 * MIB)
    + row("allocate", 0xC000, 64 * MIB, 0x20)
    + row("free", 0xB000, 32 * MIB, 0x20)
)


@pytest.mark.parametrize("streams", ["bound", "raw"])
@pytest.mark.parametrize("device", ["cpu", "pinned", "sim:0"])
def test_the_report(device: str, streams: str) -> None:
    report = replay(LOG, "--device", device, "--streams", streams, "--verify", "--repeat=3").json
    expected = {
        "format_version": 1,
        "device": device,
        "simulated": device == "sim:0",
        "streams": streams,
        "finished": True,
        "error": None,
        "verified": True,
        "verify_faults": 0,
        "passes": 3,
        "events": 5,
        "peak_live_bytes": 96 * MIB,
        "limit_bytes": 0,
    }
    assert {key: report[key] for key in expected} == expected
    assert report["peak_reserved_bytes"] >= 96 * MIB
    assert report["ns_per_call"] > 0


def test_pinned_memory_with_streams() -> None:
    report = replay(LOG, "--device=pinned", "--verify", "--busy", DEVPOOL_RUNTIME="sim").json
    assert report["verified"] and report["simulated"] and not report["pageable"]


def test_the_summary_says_that_it_is_simulated() -> None:
    out = devpool("replay", "-", "--device", "sim", "--repeat", 2, "--verify", stdin=LOG).out
    for part in ("sim:0 (simulated", "5 on 3 streams", "96 MiB", "warm pass", "verified"):
        assert part in out


def test_blocks_left_live_do_not_pile_up() -> None:
    assert replay(LOG, "--repeat", 20, "--limit", "100M").json["passes"] == 20


@pytest.mark.parametrize("streams", ["bound", "raw"])
def test_a_free_on_another_stream_is_ordered_after_the_allocation(streams: str) -> None:
    rows = (
        row("allocate", 0xA000, MIB, 0x10 + i % 3) + row("free", 0xA000, MIB, 0x10 + i % 4)
        for i in range(200)
    )
    report = replay(HEADER + "".join(rows), "--verify", "--busy=7", "--streams", streams).json
    assert report["verified"] and report["busy_ns"] == 7000


def test_busy_needs_streams() -> None:
    assert "no streams" in replay(LOG, "--device", "cpu", "--busy", status=2).err


@pytest.mark.parametrize("limit", ["128M", "128 MiB", "0.125g", "12.5%", str(128 * MIB)])
def test_limits_take_sizes_and_shares(limit: str) -> None:
    report = replay(LOG, "--limit", limit, DEVPOOL_SIM_MEMORY="1G").json
    assert report["limit_bytes"] == 128 * MIB >= report["peak_reserved_bytes"]


def test_the_flag_overrides_the_variable() -> None:
    assert "DEVPOOL_GPU_LIMIT" in replay(LOG, status=1, DEVPOOL_GPU_LIMIT="64M").err
    assert replay(LOG, "--limit", "none", DEVPOOL_GPU_LIMIT="64M").json["limit_bytes"] == 0
    assert "DEVPOOL_GPU_LIMIT" in replay(LOG, status=2, DEVPOOL_GPU_LIMIT="lots").err


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_running_out_names_the_event(device: str) -> None:
    outcome = replay(LOG, "--device", device, "--limit", "90M", "--verify", status=1)
    assert "event 4 of 5" in outcome.err
    report = outcome.json
    assert report["error"] in outcome.err
    assert report["out_of_memory"] and not report["finished"] and not report["verified"]
    assert report["ns_per_call"] is None


def test_the_limit_found_fits_and_one_page_less_does_not() -> None:
    # Small blocks outlive large ones between them, so the limit is well above the peak.
    rows = [row("allocate", 0x1000 + i, (1 + i % 2 * 4) * MIB + 512) for i in range(40)]
    rows += [row("free", 0x1000 + i, 5 * MIB + 512) for i in range(1, 40, 2)]
    log = HEADER + "".join(rows) + row("allocate", 0xF000, 200 * MIB)
    report = replay(log, "--find-limit").json
    limit = report["tightest_limit_bytes"]
    assert report["peak_live_bytes"] <= report["peak_reserved_bytes"] <= limit
    assert report["limit_bytes"] == limit
    replay(log, "--limit", limit)
    replay(log, "--limit", limit - 2 * MIB, "--repeat", 2, status=1)


def test_the_search_on_the_host() -> None:
    limit = replay(LOG, "--find-limit", "--device", "cpu").json["tightest_limit_bytes"]
    replay(LOG, "--device", "cpu", "--limit", limit)
    replay(LOG, "--device", "cpu", "--limit", limit - MIB, "--repeat", 2, status=1)


def test_the_search_stops_at_its_ceiling() -> None:
    assert replay(LOG, "--find-limit", "--limit=90M", status=1).json["tightest_limit_bytes"] is None
    assert replay(LOG, "--find-limit", status=1, DEVPOOL_SIM_MEMORY="64M").json["out_of_memory"]
