"""Traces of real PyTorch jobs: the example, and those beside the checkout if they are there."""

import csv
import lzma
from functools import cache
from pathlib import Path

import pytest
from command import EXAMPLE_TRACE, ROOT, devpool

TRACES = sorted((ROOT.parent / "shared/traces").glob("*.csv.xz"))


@cache
def events_and_peak(path: Path) -> tuple[int, int]:
    events = live = peak = 0
    with lzma.open(path, "rt") as file:
        for row in csv.DictReader(file):
            events += 1
            live += int(row["Size"]) * (1 if row["Action"] == "allocate" else -1)
            peak = max(peak, live)
    return events, peak


def test_the_example_on_the_host() -> None:
    report = devpool("replay", EXAMPLE_TRACE, "--device", "cpu", "--json").json
    assert (report["events"], report["peak_live_bytes"]) == events_and_peak(EXAMPLE_TRACE)


@pytest.mark.parametrize("streams", ["bound", "raw"])
@pytest.mark.parametrize("path", TRACES, ids=[path.name for path in TRACES])
def test_verified_and_busy_under_a_tight_limit(path: Path, streams: str) -> None:
    events, peak = events_and_peak(path)
    limit = int(1.01 * peak)
    flags = ("--verify", "--busy", "--limit", limit, "--streams", streams, "--json")
    report = devpool("replay", path, "--device", "sim:0", "--repeat", 2, *flags).json
    assert (report["events"], report["peak_live_bytes"]) == (events, peak)
    assert report["verified"]
    assert peak <= report["peak_reserved_bytes"] <= limit


@pytest.mark.parametrize("streams", ["bound", "raw"])
@pytest.mark.parametrize("path", [p for p in TRACES if "streams" in p.name])
def test_with_no_limit_no_busy_stream_waits(path: Path, streams: str) -> None:
    flags = ("--busy", "--repeat", 2, "--streams", streams, "--json")
    report = devpool("replay", path, "--device", "sim:0", *flags).json
    assert report["stream_waits"] == report["host_waits"] == 0
    # What PyTorch's expandable segments reserve for this trace.
    assert report["peak_reserved_bytes"] <= 3.72 * report["peak_live_bytes"]
