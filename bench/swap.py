"""Unmodified programs under `devpool run --swap`, beside plain copies and CUDA's checkpoints."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cliffs import in_turns
from sections import GB, Session, gib, run_sections, stop
from training import GIB, Process, ask_all, header, python_worker, row

SCRIPT = "swap_worker.py"
LIMIT_OVER_SIZE = 26 / 24
# Long enough for a member to count as idle.
PAUSE_SECONDS = 0.2
CARD_SHARE = 0.6
JOBS = 3
# Processes differ in speed for good, by where their memory happens to lie.
COPIES = 3


def swapping(session: Session, limit: int | None = None) -> list[object]:
    flags = ["--group", "bench", "--limit", limit] if limit else []
    return [session.options.build / "devpool", "run", "--swap", *flags, "--"]


def swap_figures(session: Session, members: Sequence[Process]) -> list[dict[str, Any]]:
    command = [session.options.build / "devpool", "stats", "--json"]
    stats = json.loads(subprocess.check_output(command, timeout=session.options.timeout))
    by_pid = {process["pid"]: process["swap"] for process in stats["processes"]}
    return [by_pid[member.process.pid] for member in members]


def check_contents(worker: Process) -> None:
    if not worker.ask("intact"):
        raise SystemExit(f"the tensors of {worker.name} have changed")
    worker.ask("change")


def time_request(worker: Process) -> float:
    began = time.perf_counter()
    worker.ask("first_kernel")
    return (time.perf_counter() - began) * 1e3


def time_swaps(session: Session, pair: list[Process], plain: Process, size: int) -> float:
    """The median milliseconds until the first kernel of the one that was away is done."""
    for worker in pair:
        worker.ask("load", size)
        worker.ask("first_kernel")
    header("Request to", "Out, GiB", "In, GiB", "First kernel, ms", "Plain copies, ms", "Ratio")
    times, ratios = [], []
    for turn in range(1 + session.options.rounds):
        entering, leaving = pair[turn % 2], pair[1 - turn % 2]
        before = swap_figures(session, [leaving, entering])
        time.sleep(PAUSE_SECONDS)
        times.append(time_request(entering))
        check_contents(entering)
        after = swap_figures(session, [leaving, entering])
        left = after[0]["swapped_out_bytes"] - before[0]["swapped_out_bytes"]
        came = after[1]["swapped_in_bytes"] - before[1]["swapped_in_bytes"]
        copies = plain.ask("plain_copies", left, came)
        ratios.append(times[-1] / copies)
        name = entering.name if turn else f"{entering.name}; the other's first sleep"
        row(name, gib(left), gib(came), f"{times[-1]:.0f}", f"{copies:.0f}", f"{ratios[-1]:.2f}")
    print(f"\nThe plain copies ran at {max(left, came) / copies * 1e3 / GB:.1f} GB/s each way.")
    ratio = statistics.median(ratios[1:])
    session.verdict(f"{ratio:.2f} times as long as plain copies; target 1.5", ratio <= 1.5)
    return statistics.median(times[1:])


def time_checkpoints(pair: list[Process], caller: Process, size: int) -> float:
    """One exchange. The one must have left before the other comes, or they would pass the limit."""
    entering, leaving = pair
    for worker in pair:
        worker.send("load", size)
    for worker in pair:
        worker.receive()
        worker.ask("first_kernel")
    for call in ("Lock", "Checkpoint"):
        caller.ask("checkpoint", call, entering.process.pid)
    calls = {"Lock": leaving, "Checkpoint": leaving, "Restore": entering, "Unlock": entering}
    times = [caller.ask("checkpoint", call, worker.process.pid) for call, worker in calls.items()]
    times.append(time_request(entering))
    check_contents(entering)
    header("cuCheckpointProcess, ms", *calls, "First kernel", "In all")
    row(f"{gib(size)} GiB each way", *(f"{ms:.0f}" for ms in (*times, sum(times))))
    return float(sum(times))


def exchange(session: Session) -> None:
    size = int(session.options.gib * GIB)
    prefix = swapping(session, int(size * LIMIT_OVER_SIZE))
    plain = session.worker("plain copies", SCRIPT)
    members = [session.worker(name, SCRIPT, prefix=prefix) for name in ("A", "B")]
    names = () if session.options.no_checkpoint else ("checkpointed A", "checkpointed B")
    natives = [session.worker(name, SCRIPT) for name in names]
    session.wait_for_cuda()
    swapped = None
    with session.attempt("Swapping"):
        swapped = time_swaps(session, members, plain, size)
    stop(*members)  # the host may have no room for both pairs' copies
    if natives:
        checkpointed = time_checkpoints(natives, plain, size)
        if swapped:
            gain = checkpointed / swapped
            session.verdict(f"{gain:.1f} times as fast as checkpoints; target 10", gain >= 10)


def whole(session: Session) -> None:
    native = session.worker("native", SCRIPT)
    pair = [session.worker(name, SCRIPT, prefix=swapping(session)) for name in ("A", "B")]
    session.wait_for_cuda()
    size = int(native.ask("total_bytes") * CARD_SHARE)
    stop(native)
    for worker in pair:
        worker.ask("load", size)
    for worker in pair:
        check_contents(worker)
    intact = all(ask_all(pair, "intact").values())  # now both want the card at once
    header("Program", "Holds, GiB", "Swaps out", "Swapped out, GiB", "Swapping, s", "Waiting, s")
    for worker, swap in zip(pair, swap_figures(session, pair), strict=True):
        seconds = (f"{swap[key] / 1e3:.1f}" for key in ("swap_ms", "wait_ms"))
        row(worker.name, gib(size), swap["swaps_out"], gib(swap["swapped_out_bytes"]), *seconds)
    session.verdict(f"two programs of {CARD_SHARE:.0%} of the card each finish intact", intact)


def warm_up(job: Process) -> Any:
    job.ask("steps", 3)
    return job.ask("steps", 10)


def fair(session: Session) -> None:
    """The jobs are alike, so one run alone stands for all three."""
    native = session.worker("alone", SCRIPT)
    session.wait_for_cuda()
    warm = warm_up(native)
    steps = int(session.options.seconds / warm["seconds"] * len(warm["losses"]))
    alone = native.ask("steps", steps)
    stop(native)

    limit = int(alone["peak"] * 1.1)
    prefix = swapping(session, limit)
    jobs = [session.worker(f"Job {n + 1}", SCRIPT, prefix=prefix) for n in range(JOBS)]
    ask_all(jobs, "start")
    for job in jobs:
        warm_up(job)
    before = swap_figures(session, jobs)
    began = time.perf_counter()
    runs = ask_all(jobs, "steps", steps)
    together = time.perf_counter() - began
    after = swap_figures(session, jobs)

    title = f"{steps} steps, each job {gib(alone['peak'])} GiB of {gib(limit)}"
    header(title, "Turns", "Swapping, s", "Ended after, s", "Alone, s", "Same losses")
    turns, same = [], []
    for job, old, new in zip(jobs, before, after, strict=True):
        turns.append(new["swaps_in"] - old["swaps_in"] + (not old["away_bytes"]))
        same.append(runs[job.name]["losses"] == alone["losses"])
        times = (new["swap_ms"] - old["swap_ms"]) / 1e3, runs[job.name]["seconds"], alone["seconds"]
        row(job.name, turns[-1], *(f"{seconds:.1f}" for seconds in times), same[-1])
    ratio = together / (JOBS * alone["seconds"])
    session.verdict("every loss is the same as alone", all(same))
    session.verdict(f"each job took at least {min(turns)} turns; target 3", min(turns) >= 3)
    session.verdict(f"{ratio:.3f} times the sum of their times alone; target 1.15", ratio <= 1.15)


def compare(session: Session, name: str, workers: list[Process], request: str) -> None:
    """Native workers have the even places. All run on one core, since cores differ too."""
    for _ in range(2):
        ask_all(workers, request)
    core = max(os.sched_getaffinity(0))
    for worker in workers:
        os.sched_setaffinity(worker.process.pid, {core})
    times = list(in_turns(workers, session.options.laps, request).values())
    ratios = [
        statistics.median(lap[1::2]) / statistics.median(lap[::2])
        for lap in zip(*times, strict=True)
    ]
    low, ratio, high = statistics.quantiles(ratios)
    medians = [f"{statistics.median(own):.3f}" for own in times]
    row(
        name,
        ", ".join(medians[::2]),
        ", ".join(medians[1::2]),
        f"{ratio:.4f}",
        f"{low:.3f} to {high:.3f}",
    )
    session.verdict(f"{name}: {ratio - 1:+.2%}; target under 1%", ratio < 1.01)


def overhead(session: Session) -> None:
    def start_copies(name: str, command: Sequence[object]) -> list[Process]:
        return [
            session.start(f"{name}, {way} {n + 1}", [*prefix, *command])
            for n in range(COPIES)
            for way, prefix in (("native", []), ("--swap", swapping(session)))
        ]

    programs = start_copies("PyTorch", python_worker(SCRIPT, "default"))
    session.wait_for_cuda()
    header("Work", "Native processes, µs", "Under --swap, µs", "Ratio", "Its middle half")
    with session.attempt("The nvcc binary"):
        binaries = start_copies("nvcc", [session.options.build / "bench/launch_loop"])
        compare(session, "A tiny kernel, from an nvcc binary", binaries, "time_launch")
    # Training starts threads, which must not be confined to the one core.
    ask_all(programs, "time_step")
    compare(session, "A tiny kernel, from PyTorch", programs, "time_launch")
    compare(session, "A training step", programs, "time_step")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    build = Path(os.environ.get("BUILD_DIR", "build"))
    parser.add_argument("--build", type=Path, default=build, help="the build's directory")
    parser.add_argument("--gib", type=float, default=24, help="of each program in exchange")
    parser.add_argument("--rounds", type=int, default=4, help="timed swaps; the median counts")
    parser.add_argument("--no-checkpoint", action="store_true", help="leaves out the slow peer")
    parser.add_argument("--seconds", type=float, default=12, help="of each job alone in fair")
    parser.add_argument("--laps", type=int, default=30, help="in overhead; the median counts")
    quick = {"gib": 3, "rounds": 2, "seconds": 1.5, "laps": 4}
    return run_sections(parser, (exchange, whole, fair, overhead), quick)


if __name__ == "__main__":
    sys.exit(main())
