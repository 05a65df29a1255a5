#!/usr/bin/env python3
"""Measures devpool beside cudaMalloc, cudaMallocAsync and PyTorch's allocator, in one run.

Exit status: 0, 1 if a target was missed, or 2 if nothing could be measured.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

from measure import Bench, Job, Run
from report import Report
from sections import SECTIONS, Study
from workers import DEVPOOL, EXPANDABLE, PEERS, PYTORCH, SIMULATED, TORCH_PLUGIN, make_worker

ROOT = Path(__file__).resolve().parent.parent


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return names

    return parse


def find_traces(paths: list[Path]) -> dict[str, str]:
    traces: dict[str, str] = {}
    for path in paths:
        files = sorted(path.glob("*.csv*")) if path.is_dir() else [path]
        if not files or not files[0].exists():
            raise ValueError(f"there is no trace at {path}")
        for file in files:
            name = re.sub(r"(\.csv)?(\.gz|\.xz)?$", "", file.name, count=1)
            if traces.setdefault(name, str(file)) != str(file):
                raise ValueError(f"two traces are named {name}")
    return traces


def installed_torch() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_version(torch: Path) -> str:
    found = re.search(r"__version__ = '(.*)'", (torch / "version.py").read_text())
    return found[1] if found else "unknown"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("traces", nargs="*", type=Path, help="files or directories (default: examples/traces)")
    add("--build", type=Path, default=ROOT / "build", help="the build directory")
    add("--output", type=Path, default=Path("bench-results"), help="the directory for the results")
    add("--device", default="gpu:0", help="gpu:N, or sim:N to try the harness without a GPU")
    add("--sections", type=names_from(SECTIONS), default=list(SECTIONS), help=",".join(SECTIONS))
    add("--peers", type=names_from(PEERS), default=list(PEERS), help=",".join(PEERS) + " or none")
    add("--torch", type=Path, default=installed_torch(), help="PyTorch's package directory")
    add("--passes", type=int, default=6, help="passes for speed and memory, the first one cold")
    add("--rounds", type=int, default=3, help="times that each speed is measured, in turns")
    add("--busy-passes", type=int, default=1, help="passes with kernels in flight")
    add("--timeout", type=float, default=60, help="seconds allowed for one measurement")
    add("--budget", type=float, help="seconds after which the rest is left unmeasured")
    args = parser.parse_args()

    if args.passes < 2 or args.busy_passes < 1 or args.rounds < 1:
        parser.error("--passes must be at least 2, and --busy-passes and --rounds at least 1")
    if not args.timeout > 0 or not (args.budget is None or args.budget > 0):
        parser.error("--timeout and --budget must be above 0")
    if not (args.build / "bench/worker").exists():
        parser.error(f"{args.build} holds no build: run scripts/build, or give --build")
    if args.torch and not (args.torch / "version.py").exists():
        parser.error(f"{args.torch} is not PyTorch's package directory")
    args.build = args.build.resolve()
    args.torch = args.torch and args.torch.resolve()
    try:
        args.traces = find_traces(args.traces or [ROOT / "examples/traces"])
        args.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    return args


def why_no_torch_peer(build: Path, torch: Path | None) -> str | None:
    """Builds the plug-in where there is a Makefile; a build from elsewhere must bring it."""
    if not torch:
        return "PyTorch was not found; give --torch"
    make = ["make", "-s", "-C", str(build), TORCH_PLUGIN, f"TORCH_DIR={torch}"]
    if (build / "Makefile").exists() and subprocess.run(make, stdout=sys.stderr).returncode:
        return f"{TORCH_PLUGIN} did not build"
    return None


def start_workers(bench: Bench, args: argparse.Namespace) -> None:
    peers = args.peers if args.device.startswith(("gpu", "cuda")) else []
    torch_peers = [peer for peer in peers if peer in (PYTORCH, EXPANDABLE)]
    if torch_peers and (reason := why_no_torch_peer(args.build, args.torch)):
        for peer in torch_peers:
            bench.leave_out(peer, reason)
    names = [name for name in (DEVPOOL, *peers) if name not in bench.absent]
    bench.start({name: make_worker(name, args.build, args.device, args.torch) for name in names})

    if DEVPOOL in bench.workers and "sim" in args.sections and not args.device.startswith("sim"):
        model = make_worker(SIMULATED, args.build, "sim:0", None)
        model.variables["DEVPOOL_SIM_MEMORY"] = str(bench.devices[DEVPOOL]["total_bytes"])
        bench.start({SIMULATED: model})


def study(bench: Bench, args: argparse.Namespace) -> Report:
    device = bench.devices[DEVPOOL]
    has_torch = PYTORCH in bench.workers or EXPANDABLE in bench.workers
    setting = {
        "card": device["description"],
        "device": args.device,
        "memory_bytes": device["total_bytes"],
        "date": time.strftime("%Y-%m-%d"),
        "pytorch": torch_version(args.torch) if has_torch else None,
        "variables": {k: v for k, v in os.environ.items() if k.startswith("DEVPOOL_")},
        "left_out": bench.absent,
    }
    report = Report(args.output, setting)

    def record(allocator: str, job: Job, run: Run) -> None:
        report.runs.append({"allocator": allocator, "job": asdict(job)} | run.figures)
        report.write()
        if not run.finished and not run.out_of_memory:
            print(f"{allocator}, {job}: {run.figures['error']}", file=sys.stderr)

    bench.on_run = record
    plan = Study(bench, report, args.traces, args.passes, args.busy_passes, args.rounds)
    for name in args.sections:
        started = time.monotonic()
        SECTIONS[name](plan)
        print(f"{name}: {time.monotonic() - started:.1f} s", file=sys.stderr)
    report.write()
    return report


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), args.timeout, args.budget)
        try:
            start_workers(bench, args)
            if DEVPOOL not in bench.workers:
                return 2
            report = study(bench, args)
        finally:
            bench.stop()
    print(report.markdown(), end="")
    return int(any(target.outcome == "missed" for target in report.targets))


if __name__ == "__main__":
    sys.exit(main())
