"""Runs a benchmark's sections, each with processes and a DEVPOOL_DIR of its own."""

import argparse
import contextlib
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence

from training import GIB, Process, python_worker

GB = 1e9


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.processes: list[Process] = []
        self.outcomes: list[tuple[str, str]] = []

    def start(
        self, name: str, command: Sequence[object], variables: Mapping[str, str] | None = None
    ) -> Process:
        """It runs until the section ends."""
        self.processes.append(Process(name, command, variables, self.options.timeout))
        return self.processes[-1]

    def worker(
        self, name: str, script: str, allocator: str = "default", prefix: Sequence[object] = ()
    ) -> Process:
        return self.start(name, [*prefix, *python_worker(script, allocator)])

    def wait_for_cuda(self) -> None:
        """So that nothing is timed while a worker starts. One that fails is found when asked."""
        for process in self.processes:
            with self.attempt(f"Starting {process.name}"):
                card = process.ask("start")
                if process is self.processes[0]:
                    print(card, flush=True)

    def verdict(self, target: str, met: bool) -> None:
        self.outcomes.append(("met" if met else "MISSED", target))

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is reported, and what follows still runs."""
        try:
            yield
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit):
                traceback.print_exc()
            self.outcomes.append(("FAILED", f"{what}: {error}"))

    def run(self, section: Callable[["Session"], None]) -> None:
        print(f"\n## {section.__name__}\n", flush=True)
        began, first = time.monotonic(), len(self.outcomes)
        shared = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryDirectory(dir=shared) as os.environ["DEVPOOL_DIR"]:
            try:
                with self.attempt(section.__name__):
                    section(self)
            finally:
                stop(*self.processes)
                self.processes.clear()
        print()
        for outcome, text in self.outcomes[first:]:
            print(f"- {outcome}: {text}")
        print(f"\nThe section took {time.monotonic() - began:.0f} s.", flush=True)


def gib(size: float) -> str:
    return f"{size / GIB:.2f}"


def stop(*processes: Process) -> None:
    """Their memory is free when this returns."""
    for each in processes:
        each.process.kill()
    for each in processes:
        each.wait()


def run_sections(
    parser: argparse.ArgumentParser,
    sections: Sequence[Callable[[Session], None]],
    quick: Mapping[str, object],
) -> int:
    """The exit status. `quick` has the defaults that --quick lowers."""
    named = {section.__name__: section for section in sections}
    parser.add_argument("--sections", nargs="+", choices=named, default=list(named))
    parser.add_argument("--timeout", type=float, default=90, help="seconds for any one answer")
    parser.add_argument("--quick", action="store_true", help="small sizes, which miss the targets")
    if parser.parse_args().quick:
        parser.set_defaults(**quick)
    session = Session(parser.parse_args())
    for name in session.options.sections:
        session.run(named[name])
    return int(any(outcome in ("MISSED", "FAILED") for outcome, _ in session.outcomes))
