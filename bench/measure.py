"""Measurements: each is made once, however many tables use it."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from synthetic import pair_trace, write_trace
from workers import DEVPOOL, Worker, WorkerError

START_SECONDS = 60.0
MAX_FAILURES = 3
SCALING = "scaling"  # stands for an allocator in the runs of bench/scaling


@dataclass(frozen=True)
class Job:
    trace: str  # a path, or the name of a synthetic trace
    passes: int = 1
    limit_ratio: float = 0  # over the trace's peak live bytes; 0 for no limit
    raw: bool = False
    verify: bool = False
    busy_us: int = 0
    tail: bool = False  # adds a pass in which each call is timed
    threads: int = 0  # that replay the trace at once; 0 for a plain replay
    pinned: bool = False  # on the pinned device instead of the card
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


class Runs:
    """The measurements that have been made."""

    def __init__(self) -> None:
        self.made: dict[tuple[str, Job], Run] = {}

    def run(self, allocator: str, job: Job) -> Run:
        return self.made.get((allocator, job), Run())


class Bench(Runs):
    """Makes the measurements that are missing, while there is time."""

    def __init__(self, scratch: Path, timeout: float, budget: float | None) -> None:
        super().__init__()
        self.scratch = scratch
        self.timeout = timeout
        self.budget = budget or math.inf
        self.deadline = time.monotonic() + self.budget
        self.pause = math.inf  # no measurement begins after this
        self.workers: dict[str, Worker] = {}
        self.scaling_command: list[str] = []
        self.devices: dict[str, dict[str, Any]] = {}
        self.absent: dict[str, str] = {}
        self.failures: dict[str, int] = {}
        self.on_run: Callable[[str, Job, Run], None] = lambda allocator, job, run: None

    def within(self, seconds: float) -> float:
        return max(0, min(seconds, self.deadline - time.monotonic()))

    def start(self, workers: dict[str, Worker], traces: list[str]) -> None:
        """Starts them side by side. One that cannot start is left out, with its reason."""

        def describe(name: str, worker: Worker) -> None:
            # Nothing can be measured without devpool, but a peer is not worth much of the budget.
            patience = START_SECONDS if name == DEVPOOL else min(START_SECONDS, self.budget / 8)
            self.devices[name] = worker.receive(self.within(patience))
            worker.send({"read": traces})

        def warm_up(_: str, worker: Worker) -> None:
            """What a process does only once should not be charged to its first trace."""
            worker.receive(self.within(START_SECONDS))
            if error := self._ask(worker, Job(pair_trace(4096, 1)))["error"]:
                raise WorkerError(error)

        self.workers |= workers
        for step in (lambda _, worker: worker.launch(), describe, warm_up):
            for name in [name for name in workers if name in self.workers]:
                try:
                    step(name, workers[name])
                except (WorkerError, OSError) as error:
                    self.leave_out(name, str(error))

    def leave_out(self, allocator: str, reason: str) -> None:
        print(f"{allocator} is left out: {reason}", file=sys.stderr)
        self.absent[allocator] = reason
        if worker := self.workers.pop(allocator, None):
            worker.stop()

    def stop(self) -> None:
        for end in (Worker.kill, Worker.stop):
            for worker in self.workers.values():
                end(worker)

    def run(self, allocator: str, job: Job) -> Run:
        started = time.monotonic()
        if (allocator, job) not in self.made and started < min(self.pause, self.deadline):
            figures = self._scale() if allocator == SCALING else self._measure(allocator, job)
            if figures:
                run = Run(figures | {"wall_seconds": round(time.monotonic() - started, 3)})
                self.made[allocator, job] = run
                self.on_run(allocator, job, run)
        return super().run(allocator, job)

    def _ask(self, worker: Worker, job: Job) -> dict[str, Any]:
        worker.send(job.message() | {"trace": write_trace(job.trace, self.scratch)})
        return worker.receive(self.within(self.timeout))

    def _measure(self, allocator: str, job: Job) -> dict[str, Any]:
        if allocator in self.workers and not self.workers[allocator].process:
            self.start({allocator: self.workers[allocator]}, [])
        worker = self.workers.get(allocator)
        if not worker:
            return {}
        try:
            figures = self._ask(worker, job)
        except WorkerError as error:
            if time.monotonic() >= self.deadline:
                worker.stop()
                return {}
            figures = {"finished": False, "error": str(error)}
        if not figures["finished"] and not figures.get("out_of_memory"):
            self._replace(allocator)
        return figures

    def _replace(self, allocator: str) -> None:
        """CUDA's errors can be sticky, so the next measurement gets a new process."""
        self.workers[allocator].stop()
        self.failures[allocator] = self.failures.get(allocator, 0) + 1
        if allocator != DEVPOOL and self.failures[allocator] == MAX_FAILURES:
            self.leave_out(allocator, f"it has failed {MAX_FAILURES} times")

    def _scale(self) -> dict[str, Any]:
        """Keeps the rows that the program printed, however it ended."""
        allowed = self.within(3 * self.timeout)
        try:
            done = subprocess.run(self.scaling_command, capture_output=True, timeout=allowed)
            output, error = done.stdout, None
            if done.returncode:
                error = f"status {done.returncode}: {done.stderr.decode(errors='replace')}"
        except subprocess.TimeoutExpired as late:
            if time.monotonic() >= self.deadline and not late.stdout:
                return {}
            output, error = late.stdout or b"", f"not done in {allowed:.3g} s"
        rows = [json.loads(line) for line in output.split(b"\n")[:-1]]
        return {"finished": not error, "error": error, "rows": rows}
