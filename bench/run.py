#!/usr/bin/env python3
"""Measures devpool beside PyTorch's, CUDA's, RMM's and CUB's allocators, in one run.

Exit status: 0, 1 if a target was missed, or 2 if nothing could be measured.
"""

import argparse
import importlib.util
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from measure import Bench, Job, Run
from report import Report, printable
from results import MAX_ROUNDS, SECTIONS, Plan, Results, load
from workers import (
    CACHING_PEERS,
    DEVPOOL,
    EXPANDABLE,
    HOST_ALLOC,
    MALLOC,
    PEERS,
    PYTORCH,
    RMM,
    SIMULATED,
    Places,
)

ROOT = Path(__file__).resolve().parent.parent
ONLY_FOR = {MALLOC: "malloc", HOST_ALLOC: "pinned"}
SECTION_SHARE = 0.45  # of the budget: the most that one section takes in one round


def names_from(choices: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else list(dict.fromkeys(text.split(",")))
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


def installed(package: str) -> Path | None:
    spec = importlib.util.find_spec(package)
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
    add("--torch", type=Path, default=installed("torch"), help="PyTorch's package directory")
    add("--rmm", type=Path, default=installed("librmm"), help="librmm's package directory")
    add("--passes", type=int, default=6, help="passes for speed and memory, the first one cold")
    add("--rounds", type=int, default=3, help="times that each speed is measured, in turns")
    add("--busy-passes", type=int, default=1, help="passes with kernels in flight")
    add("--timeout", type=float, default=60, help="seconds allowed for one measurement")
    add("--budget", type=float, help="seconds after which the rest is left unmeasured")
    add("--redraw", type=Path, metavar="JSON", help="measure nothing; draw these saved results")
    args = parser.parse_args()
    try:
        if args.redraw:
            args.redraw = load(args.redraw)
        else:
            check_arguments(args)
        args.output.mkdir(parents=True, exist_ok=True)
    except (ValueError, OSError) as error:
        parser.error(printable(str(error)))
    return args


def check_arguments(args: argparse.Namespace) -> None:
    if args.passes < 2 or args.busy_passes < 1 or args.rounds < 1:
        raise ValueError("--passes must be at least 2, and --busy-passes and --rounds at least 1")
    if not args.timeout > 0 or not (args.budget is None or args.budget > 0):
        raise ValueError("--timeout and --budget must be above 0")
    if not (args.build / "bench/worker").exists():
        raise ValueError(f"{args.build} holds no build: run scripts/build, or give --build")
    if args.torch and not (args.torch / "version.py").exists():
        raise ValueError(f"{args.torch} is not PyTorch's package directory")
    if args.rmm and not (args.rmm / "VERSION").exists():
        raise ValueError(f"{args.rmm} is not librmm's package directory")
    if args.rounds > MAX_ROUNDS:
        raise ValueError(f"--rounds can be at most {MAX_ROUNDS}")
    args.build = args.build.resolve()
    args.torch = args.torch and args.torch.resolve()
    args.rmm = args.rmm and args.rmm.resolve()
    args.traces = find_traces(args.traces or [ROOT / "examples/traces"])
    args.peers = [
        peer
        for peer in args.peers
        if args.device.startswith(("gpu", "cuda"))
        and (peer not in ONLY_FOR or ONLY_FOR[peer] in args.sections)
    ]


def start_workers(bench: Bench, args: argparse.Namespace) -> None:
    places = Places(args.build, args.torch, args.rmm)
    for peer in args.peers:
        if reason := places.why_no_plugin(peer):
            bench.leave_out(peer, reason)
    names = [name for name in (DEVPOOL, *args.peers) if name not in bench.absent]
    traces = list(args.traces.values())
    bench.start({name: places.worker(name, args.device) for name in names}, traces)
    bench.scaling_command = [str(args.build / "bench/scaling"), "--json", args.device, "1"]

    if DEVPOOL in bench.workers and "sim" in args.sections and not args.device.startswith("sim"):
        model = places.worker(SIMULATED, "sim:0")
        model.variables["DEVPOOL_SIM_MEMORY"] = str(bench.devices[DEVPOOL]["total_bytes"])
        bench.start({SIMULATED: model}, traces)


def setting_of(bench: Bench, args: argparse.Namespace) -> dict[str, Any]:
    device = bench.devices[DEVPOOL]
    has_torch = PYTORCH in bench.workers or EXPANDABLE in bench.workers
    return {
        "card": device["description"],
        "device": args.device,
        "memory_bytes": device["total_bytes"],
        "processors": len(os.sched_getaffinity(0)),
        "date": time.strftime("%Y-%m-%d"),
        "pytorch": torch_version(args.torch) if has_torch else None,
        "rmm": (args.rmm / "VERSION").read_text().strip() if RMM in bench.workers else None,
        "variables": {k: v for k, v in os.environ.items() if k.startswith("DEVPOOL_")},
        "left_out": bench.absent,
    }


def measure(bench: Bench, args: argparse.Namespace) -> Results:
    """Every section gets its first round before any gets its second."""
    pools = [DEVPOOL, *(name for name in CACHING_PEERS if name in args.peers)]
    plan = Plan(args.sections, args.traces, pools, args.passes, args.busy_passes, args.rounds)
    results = Results(setting_of(bench, args), plan)
    results.runs.made = bench.made

    def record(allocator: str, job: Job, run: Run) -> None:
        results.save(args.output)
        if not run.finished and not run.out_of_memory:
            print(printable(f"{allocator}, {job}: {run.figures['error']}"), file=sys.stderr)

    bench.on_run = record
    for rounds in range(1, args.rounds + 1):
        for name in args.sections:
            started, before = time.monotonic(), len(bench.made)
            bench.pause = started + SECTION_SHARE * bench.budget
            try:
                SECTIONS[name](plan.study(bench, Report({}), rounds))
            except Exception as error:  # The other sections are still worth having.
                traceback.print_exc()
                results.faults[name] = repr(error)
            if len(bench.made) > before:
                results.write(args.output)
                took = time.monotonic() - started
                print(f"{name}, round {rounds}: {took:.1f} s", file=sys.stderr)
    return results


def run(args: argparse.Namespace) -> Results | None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), args.timeout, args.budget)
        try:
            started = time.monotonic()
            start_workers(bench, args)
            print(f"starting: {time.monotonic() - started:.1f} s", file=sys.stderr)
            return measure(bench, args) if DEVPOOL in bench.workers else None
        finally:
            bench.stop()


def main() -> int:
    args = parse_arguments()
    results = args.redraw or run(args)
    if not results:
        return 2
    print(results.write(args.output), end="")
    return int(any(target.outcome == "missed" for target in results.targets))


if __name__ == "__main__":
    sys.exit(main())
