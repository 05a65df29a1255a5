"""What the sections share. A section asks for runs, and makes its tables and verdicts from them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from measure import Job, Run, Runs
from report import NOT_MEASURED, Report, Target, number
from workers import DEVPOOL

MS = 1e-6

Jobs = dict[str, tuple[str, Job]]  # an allocator and its job, by column


@dataclass
class Study:
    runs: Runs
    report: Report
    traces: dict[str, str]  # paths by name
    pools: list[str]  # devpool, then the peers that cache
    passes: int
    busy_passes: int
    rounds: int
    rounds_made: set[int] = field(default_factory=set)  # by devpool; the budget may cut them

    def plain_job(self, trace: str, raw: bool = False) -> Job:
        return Job(self.traces[trace], self.passes, raw=raw, tail=True)

    def plain(self, allocator: str, trace: str, raw: bool = False) -> Run:
        return self.runs.run(allocator, self.plain_job(trace, raw))

    def in_turns(
        self, jobs: Jobs, by: str = "ns_per_call", again: Callable[[str], bool] = lambda _: True
    ) -> dict[str, Run]:
        """Each job's median round. The jobs take turns, since a machine's speed drifts."""
        rounds: dict[str, list[Run]] = {key: [] for key in jobs}
        for n in range(self.rounds):
            for key, (who, job) in jobs.items():
                if n == 0 or (rounds[key][-1].finished and again(key)):
                    rounds[key].append(self.runs.run(who, replace(job, round=n)))
        self.rounds_made.add(sum(bool(run.figures) for run in rounds[DEVPOOL]))
        return {key: median(runs, by) for key, runs in rounds.items()}


def median(runs: list[Run], by: str) -> Run:
    """A failure in any round counts. Of an even number, the slower middle one is taken."""
    failed = [run for run in runs if run.finished is False]
    timed = sorted((run for run in runs if run.finished), key=lambda run: run.figures[by])
    return failed[0] if failed else timed[len(timed) // 2] if timed else Run()


def cell(run: Run, shown: str) -> str:
    if run.finished is None:
        return NOT_MEASURED
    return shown if run.finished else "out of memory" if run.out_of_memory else "failed"


def figure(run: Run, key: str, scale: float = 1, digits: int = 0) -> str:
    return cell(run, number(run.get(key, scale), digits))


def judge(target: Target, case: str, ours: Run, margin: float | None, shown: str) -> str:
    """Met if the margin is not negative. A run of ours that failed is a miss."""
    met = False if ours.finished is False else None if margin is None else margin >= 0
    return target.mark(case, met, shown)


def minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b
