"""Real PyTorch training on varying lengths, with devpool beside PyTorch's own allocator.

Each allocator has a process of its own. For timings they take turns on the card.
"""

import argparse
import contextlib
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

SETTINGS = {"default": "", "expandable": "expandable_segments:True", "devpool": ""}
CAPPED = ", capped"
GIB = 1 << 30
BATCH, STEPS = 64, 16
# All three allocators keep their caches on the card, so larger batches would crowd it.
SERVED_BATCHES, SERVING_STREAMS = (16, 64, 128), 4
COMPARED = ("Step, ms", "Against default", "Same losses", "Peak reserved, GiB")


class Process:
    """A program that answers each line of JSON with one."""

    def __init__(
        self,
        name: str,
        command: Sequence[object],
        variables: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> None:
        self.name, self.timeout = name, timeout
        inherited = {k: v for k, v in os.environ.items() if not k.endswith("_ALLOC_CONF")}
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**inherited, **(variables or {})},
        )

    def send(self, name: str, *arguments: Any) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # receive says so
            os.write(self.process.stdin.fileno(), f"{json.dumps([name, arguments])}\n".encode())

    def receive(self) -> Any:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], self.timeout)[0]:
            self.process.kill()
            raise SystemExit(f"the worker for {self.name} did not answer in {self.timeout} s")
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise SystemExit(f"the worker for {self.name} has failed")

    def ask(self, name: str, *arguments: Any) -> Any:
        self.send(name, *arguments)
        return self.receive()

    def wait(self) -> None:
        try:
            self.process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            print(f"the worker for {self.name} does not end", file=sys.stderr)


def python_worker(script: str, allocator: str) -> list[object]:
    return [sys.executable, Path(__file__).with_name(script), allocator]


class Worker(Process):
    def __init__(
        self, allocator: str, suffix: str = "", script: str = "training_worker.py"
    ) -> None:
        variables = {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[allocator]} if SETTINGS[allocator] else {}
        super().__init__(allocator + suffix, python_worker(script, allocator), variables)


def ask_all(workers: Sequence[Process], name: str, *arguments: Any) -> dict[str, Any]:
    for worker in workers:
        worker.send(name, *arguments)
    return {worker.name: worker.receive() for worker in workers}


def in_turn(workers: Sequence[Process], turn: int) -> list[Process]:
    first = turn % len(workers)
    return [*workers[first:], *workers[:first]]


def time_steps(
    workers: Sequence[Process], rounds: int, batch: int = BATCH, streams: int = 0
) -> dict[str, list[Any]]:
    """The rounds of each worker that finished. The first, untimed one comes first."""
    cold = ask_all(workers, "train", batch, STEPS, 0, streams)
    runs = {name: [run] for name, run in cold.items()}
    for seed in range(1, rounds + 1):
        for worker in in_turn(workers, seed):
            if all(runs[worker.name]):
                runs[worker.name].append(worker.ask("train", batch, STEPS, seed, streams))
    return {name: done for name, done in runs.items() if all(done)}


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


def ratio(runs: list[Any], base: list[Any]) -> str:
    return spread([a["step_ms"] / b["step_ms"] for a, b in zip(runs[1:], base[1:], strict=True)])


def mean_ms(runs: list[Any]) -> str:
    return f"{statistics.mean(run['step_ms'] for run in runs[1:]):.2f}"


def compared(runs: dict[str, list[Any]]) -> Iterator[tuple[object, ...]]:
    """Each allocator's name, and its cells under COMPARED."""
    losses = {name: [run["losses"] for run in own] for name, own in runs.items()}
    for name, own in runs.items():
        same = losses[name] == losses["default"]
        reserved = f"{own[-1]['peak_reserved'] / GIB:.2f}"
        yield name, mean_ms(own), ratio(own, runs["default"]), same, reserved


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def warm_up(workers: list[Worker], rounds: int, batch: int = BATCH, streams: int = 0) -> None:
    """Every length comes up again when timed, so no library is still choosing kernels by then."""
    ask_all(workers, "reset")
    for seed in range(1, rounds + 1):
        ask_all(workers, "train", batch, STEPS, seed, streams)


def steps(workers: list[Worker], options: argparse.Namespace) -> None:
    # A machine's speed drifts, so capped processes take their turns among the others.
    capped = [Worker(allocator, CAPPED) for allocator in SETTINGS]
    warm_up(workers + capped, options.rounds)
    peak = workers[0].ask("train", BATCH, STEPS, 0)["peak_requested"]
    cap = int(peak * options.tight)
    ask_all(workers, "reset")
    ask_all(capped, "reset", cap)
    runs = time_steps(workers + capped, options.rounds)
    for worker in capped:
        worker.process.communicate()

    header("Allocator", *COMPARED)
    for cells in compared({name: runs[name] for name in SETTINGS}):
        row(*cells)
    header(
        f"Under {options.tight} times the peak, {cap / GIB:.2f} GiB",
        "Step, ms",
        "Against no cap",
        "Driver calls a step",
    )
    for name in SETTINGS:
        if own := runs.get(name + CAPPED):
            calls = statistics.mean(run["driver_calls"] for run in own[1:]) / STEPS
            row(name, mean_ms(own), ratio(own, runs[name]), f"{calls:.1f}")
        else:
            row(name, "out of memory", "", "")
    ask_all(workers, "reset")


def serving(workers: list[Worker], options: argparse.Namespace) -> None:
    header("Batch", "Streams", "Allocator", *COMPARED)
    for size in SERVED_BATCHES:
        warm_up(workers, options.rounds, size, SERVING_STREAMS)
        for streams in (1, SERVING_STREAMS):
            ask_all(workers, "reset")
            for cells in compared(time_steps(workers, options.rounds, size, streams)):
                row(size, streams, *cells)
    ask_all(workers, "reset")


def calls(workers: list[Worker], options: argparse.Namespace) -> None:
    header("Through", "Live tensors", "Allocator", "Allocation and free, ns", "Times as fast")
    for through, live in itertools.product(("allocate", "new_empty"), (1, 256)):
        ask_all(workers, "reset")
        ask_all(workers, "calls", through, live)
        times: dict[str, list[float]] = {worker.name: [] for worker in workers}
        for turn in range(options.rounds):
            for worker in in_turn(workers, turn):
                times[worker.name].append(worker.ask("calls", through, live))
        for name, own in times.items():
            gains = [base / ns for base, ns in zip(times["default"], own, strict=True)]
            row(through, live, name, f"{statistics.median(own):.0f}", spread(gains))
    ask_all(workers, "reset")


def batch(workers: list[Worker], options: argparse.Namespace) -> None:
    largest = ask_all(workers, "largest_batch", int(options.cap * GIB), 9)
    header("Allocator", f"Largest batch under {options.cap:g} GiB")
    for name, size in largest.items():
        row(name, size)


def pipeline(workers: list[Worker], _: argparse.Namespace) -> None:
    header("PyTorch's allocator, beside CuPy", "Each takes 60% of the card in turn")
    for worker in workers:
        row(worker.name, worker.ask("pipeline", 0.6, 3))
        worker.process.communicate()  # its caches would crowd the next one out


def main() -> None:
    sections = {section.__name__: section for section in (steps, serving, calls, batch, pipeline)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=7, help=f"timed rounds of {STEPS} steps")
    parser.add_argument("--cap", type=float, default=12, help="GiB, for the largest batch")
    parser.add_argument("--tight", type=float, default=1.03, help="a cap, in peaks")
    options = parser.parse_args()
    workers = [Worker(allocator) for allocator in SETTINGS]
    print(ask_all(workers, "card")["default"], flush=True)
    for name, section in sections.items():
        if name in options.sections:
            section(workers, options)


if __name__ == "__main__":
    main()
