"""The benchmark's harness, without a GPU."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest
from command import BUILD, HEADER, MIB, NASTY, ROOT, environment, row

PEERS = ["pytorch", "pytorch-expandable", "cudaMallocAsync", "rmm", "cub"]
SMALL_LOG = HEADER + row("allocate", 0xA000, 1024 * MIB)


def run_script(*args: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, ROOT / "bench/run.py", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, env=environment())


def bench(folder: Path, log: str, *args: str, status: int | None = 0) -> tuple[Any, str]:
    """With a status of None, targets on time may be met or missed."""
    trace = folder / "job.csv"
    trace.write_text(log)
    done = run_script(trace, "--build", BUILD, "--output", folder, *args)
    assert done.returncode in ((0, 1) if status is None else (status,)), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert done.stdout == (folder / "results.md").read_text()
    return json.loads((folder / "results.json").read_text()), done.stdout


def outcome(results: Any, words: str) -> str:
    (found,) = [target["outcome"] for target in results["targets"] if words in target["text"]]
    return str(found)


def test_every_section_runs_and_targets_that_need_peers_stay_open(tmp_path: Path) -> None:
    sections = "pair,threads,speed,cold,fit,pinned,memory,limits,sim,verify,busy,malloc,tightest"
    args = ("--device=sim:0", "--rounds=1", f"--sections={sections}")
    results, text = bench(tmp_path, SMALL_LOG, *args, status=None)
    assert all(run["simulated"] for run in results["runs"])
    assert not results["faults"] and "## Failures" not in text
    assert {run["job"]["threads"] for run in results["runs"] if run.get("calls")} == {1, 8}
    assert all(run["clock_ns"] > 0 for run in results["runs"] if run["job"]["tail"])
    assert outcome(results, "under 1.05") == outcome(results, "under 1.02") == "met"
    assert outcome(results, "Hot pair") == outcome(results, "within 1%") == "not measured"
    assert outcome(results, "Pinned") == outcome(results, "Cold") == "not measured"
    cells = text.split("Simulated against real")[1].split("\n| ")[2].split("|")
    assert [cell.strip() for cell in cells[1:3]] == ["-", "1,024"]

    again = tmp_path / "again"
    run_script("--redraw", tmp_path / "results.json", "--output", again, "--build", "/nowhere")
    for name in ("results.json", "results.md", "results.svg"):
        assert (again / name).read_text() == (tmp_path / name).read_text()


def test_every_case_of_scaling_gets_a_verdict(tmp_path: Path) -> None:
    if "-fsanitize=thread" in (BUILD / "Makefile").read_text():
        pytest.skip("a million blocks take too long under ThreadSanitizer")
    args = ("--device=sim:0", "--rounds=1", "--sections=scaling")
    results, _ = bench(tmp_path, SMALL_LOG, *args, status=None)
    verdicts = [met for target in results["targets"] for met in target["cases"].values()]
    assert len(verdicts) == 16 and None not in verdicts


def test_a_missed_target_is_marked(tmp_path: Path) -> None:
    log = HEADER + row("allocate", 0xA000, 1000)
    results, text = bench(tmp_path, log, "--device=sim:0", "--sections=limits", status=1)
    assert outcome(results, "under 1.05") == "missed"
    assert "out of memory (**missed**)" in text


def test_the_shared_library_is_measured(tmp_path: Path) -> None:
    log = HEADER + row("allocate", 0xA000, MIB)
    results, _ = bench(tmp_path, log, "--device=cpu", "--sections=verify")
    assert outcome(results, "verifies") == "met"


def test_a_bad_trace_is_a_failure_with_its_line(tmp_path: Path) -> None:
    _, text = bench(tmp_path, HEADER + "junk\n", "--device=sim:0", "--sections=limits", status=1)
    assert "job.csv, line 2" in text


def saved_replays(times: dict[str, list[float | str]], name: str = "job") -> Any:
    """Results on bound streams, with each allocator's time or error in each round."""
    runs = [
        {
            "allocator": allocator,
            "job": {"trace": "job.csv", "passes": 4, "tail": True, "round": n},
            "finished": not isinstance(time, str),
            "error": time,
        }
        | {"ns_per_call": time, "cold_pass_ns": time, "p999_ns": 1234, "clock_ns": 25}
        for allocator, rounds in times.items()
        for n, time in enumerate(rounds)
    ]
    plan = {"sections": ["speed", "cold"], "traces": {name: "job.csv"}}
    plan |= {"pools": ["devpool", *PEERS], "passes": 4, "busy_passes": 1, "rounds": 3}
    return {
        "format_version": 1,
        "setting": {"card": name},
        "plan": plan,
        "faults": {},
        "runs": runs,
    }


def redraw(folder: Path, saved: Any) -> tuple[Any, str]:
    (folder / "saved.json").write_text(json.dumps(saved), encoding="utf-8-sig")
    done = run_script("--redraw", folder / "saved.json", "--output", folder)
    assert done.returncode in (0, 1) and not done.stderr, done.stderr
    return json.loads((folder / "results.json").read_text()), done.stdout


@pytest.mark.parametrize(
    ("changes", "over_torch", "over_all", "cold"),
    [
        ({}, "met", "met", "met"),
        ({"devpool": [31, 5, 40]}, "missed", "met", "met"),
        ({"pytorch": [299]}, "missed", "met", "met"),
        ({"pytorch-expandable": [29]}, "missed", "missed", "missed"),
        ({"cub": [29]}, "met", "missed", "met"),
        ({"rmm": []}, "met", "not measured", "met"),
        ({"rmm": ["it crashed"], "cub": [29]}, "met", "missed", "met"),
        ({"devpool": [30, "it crashed"]}, "missed", "missed", "missed"),
    ],
)
def test_verdicts_follow_the_median_round(tmp_path, changes, over_torch, over_all, cold) -> None:
    times = {"devpool": [90, 30, 20]} | {peer: [300] for peer in PEERS} | changes
    results, text = redraw(tmp_path, saved_replays(times))
    assert outcome(results, "bound streams: 10 times") == over_torch
    assert outcome(results, "bound streams: ahead") == over_all
    assert outcome(results, "Cold") == cold
    assert outcome(results, "raw handles: 4 times") == "not measured"
    assert "300.0 (1,234)" in text and "less 25 ns" in text


def test_names_stay_text_in_the_tables_and_the_chart(tmp_path: Path) -> None:
    _, text = redraw(tmp_path, saved_replays({"devpool": [30], "rmm": [300]}, NASTY))
    assert "<" not in text and "\x1b" not in text
    tags = [node.tag.split("}")[1] for node in ElementTree.parse(tmp_path / "results.svg").iter()]
    assert "img" not in tags
    assert tags.count("path") == 6  # two allocators, in two panels and the legend


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ('{"format_version": 2}', "format_version is 2"),
        ('{"format_version": 1, "setting": {}}', "lacks 'plan'"),
        (json.dumps(saved_replays({"devpool": [[1]]})), "section cold fails"),
    ],
)
def test_other_files_are_not_redrawn(tmp_path: Path, text: str, cause: str) -> None:
    (tmp_path / "results.json").write_text(text)
    done = run_script("--redraw", tmp_path / "results.json", "--output", tmp_path)
    assert done.returncode == 2 and cause in done.stderr
    assert (tmp_path / "results.json").read_text() == text


def test_a_program_that_fails_loses_nothing_else(tmp_path: Path) -> None:
    programs = tmp_path / "build/bench"
    programs.mkdir(parents=True)
    (programs / "worker").symlink_to(BUILD.resolve() / "bench/worker")
    first = {"case": "first", "clock_ns": 20, "p999_ns": [5, 6]}
    first |= {"median_ns": [10, 30], "metadata_bytes": [100, 100]}
    (programs / "scaling").write_text(
        f"#!/bin/sh\necho '{json.dumps(first)}'; echo ouch >&2; exit 3"
    )
    (programs / "scaling").chmod(0o755)
    args = ("--device=sim:0", "--sections=scaling,fit", f"--build={programs.parent}")
    results, text = bench(tmp_path, SMALL_LOG, *args, status=1)
    assert "status 3: ouch" in text and outcome(results, "under 1.01") == "met"
    assert outcome(results, "twice the time") == "missed"
    assert outcome(results, "twice the metadata") == "not measured"
