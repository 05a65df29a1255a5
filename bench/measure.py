"""Measurements: each is made once, however many tables use it."""

import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workers import Worker, WorkerError

START_SECONDS = 60.0


@dataclass(frozen=True)
class Job:
    trace: str
    passes: int = 1
    limit_ratio: float = 0  # over the trace's peak live bytes; 0 for no limit
    raw: bool = False
    verify: bool = False
    busy_us: int = 0
    round: int = 0  # tells repeats of one measurement apart

    def message(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "round"}


@dataclass(frozen=True)
class Run:
    """What `devpool replay --json` gives. Empty if the measurement was not made."""

    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def finished(self) -> bool | None:
        return self.figures.get("finished")

    @property
    def out_of_memory(self) -> bool:
        return bool(self.figures.get("out_of_memory"))

    def get(self, key: str, scale: float = 1) -> float | None:
        return self.figures[key] * scale if self.finished else None

    @property
    def reserved_ratio(self) -> float | None:
        return ratio(self.get("peak_reserved_bytes"), self.get("peak_live_bytes"))


def ratio(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def write_pair_trace(folder: Path, size: int, pairs: int) -> str:
    """A trace that allocates and frees one block again and again, on a created stream."""
    path = folder / f"pair-{size}-{pairs}.csv"
    pair = f"allocate,0x1000,{size},0x10\nfree,0x1000,{size},0x10\n"
    path.write_text("Action,Pointer,Size,Stream\n" + pair * pairs)
    return str(path)


class Bench:
    def __init__(self, scratch: Path, timeout: float, budget: float | None) -> None:
        self.scratch = scratch
        self.timeout = timeout
        self.deadline = time.monotonic() + (budget or math.inf)
        self.workers: dict[str, Worker] = {}
        self.devices: dict[str, dict[str, Any]] = {}
        self.absent: dict[str, str] = {}
        self.runs: dict[tuple[str, Job], Run] = {}
        self.on_run: Callable[[str, Job, Run], None] = lambda allocator, job, run: None

    def start(self, workers: dict[str, Worker]) -> None:
        """Starts them side by side. One that cannot start is left out, with its reason."""
        for worker in workers.values():
            worker.launch()
        self.workers |= workers
        # What a process does only once should not be charged to its first trace.
        warm_up = Job(write_pair_trace(self.scratch, 4096, 1)).message()
        for name, worker in workers.items():
            try:
                self.devices[name] = worker.receive(START_SECONDS)
                worker.send(warm_up)
                if error := worker.receive(self.timeout)["error"]:
                    raise WorkerError(error)
            except WorkerError as error:
                self.leave_out(name, str(error))

    def leave_out(self, allocator: str, reason: str) -> None:
        print(f"{allocator} is left out: {reason}", file=sys.stderr)
        self.absent[allocator] = reason
        if worker := self.workers.pop(allocator, None):
            worker.stop()

    def stop(self) -> None:
        for worker in self.workers.values():
            worker.stop()

    def run(self, allocator: str, job: Job) -> Run:
        if (allocator, job) not in self.runs:
            run = self.runs[allocator, job] = self._measure(allocator, job)
            if run.figures:
                self.on_run(allocator, job, run)
        return self.runs[allocator, job]

    def _measure(self, allocator: str, job: Job) -> Run:
        if time.monotonic() >= self.deadline:
            return Run()
        if allocator in self.workers and not self.workers[allocator].process:
            self.start({allocator: self.workers[allocator]})
        worker = self.workers.get(allocator)
        if not worker:
            return Run()

        started = time.monotonic()
        try:
            worker.send(job.message())
            figures = worker.receive(max(0, min(self.timeout, self.deadline - started)))
        except WorkerError as error:
            worker.stop()
            if time.monotonic() >= self.deadline:
                return Run()
            figures = {"finished": False, "error": str(error)}
        run = Run(figures | {"wall_seconds": round(time.monotonic() - started, 3)})
        # CUDA's errors can be sticky, so the next measurement gets a new process.
        if not run.finished and not run.out_of_memory:
            worker.stop()
        return run
