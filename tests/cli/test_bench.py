"""The benchmark's harness, without a GPU."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from command import BUILD, HEADER, MIB, ROOT, environment, row


def bench(folder: Path, log: str, *args: str, status: int = 0) -> tuple[Any, str]:
    trace = folder / "job.csv"
    trace.write_text(log)
    command = [sys.executable, ROOT / "bench/run.py", trace, "--build", BUILD, "--output", folder]
    done = subprocess.run([*command, *args], capture_output=True, text=True, env=environment())
    assert done.returncode == status, done.stderr
    assert done.stdout == (folder / "results.md").read_text()
    return json.loads((folder / "results.json").read_text()), done.stdout


def outcome(results: Any, words: str) -> str:
    (found,) = [target["outcome"] for target in results["targets"] if words in target["text"]]
    return str(found)


def test_every_section_runs_and_targets_that_need_peers_stay_open(tmp_path: Path) -> None:
    results, _ = bench(tmp_path, HEADER + row("allocate", 0xA000, 1024 * MIB), "--device=sim:0")
    assert all(run["simulated"] for run in results["runs"])
    assert outcome(results, "under 1.05") == outcome(results, "under 1.02") == "met"
    assert outcome(results, "Hot pair") == outcome(results, "within 1%") == "not measured"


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
