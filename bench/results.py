"""A run's results: saved as JSON, from which alone the tables and the chart are made."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import fit
import speed
from chart import draw
from measure import Job, Run, Runs
from report import Report, Target
from study import Study

FORMAT_VERSION = 1
MAX_BYTES = 64 << 20
MAX_ROUNDS = 100
CHART = "results.svg"

# Those that matter most come first, in case time runs out.
SECTIONS: dict[str, Callable[[Study], None]] = {
    section.__name__: section
    for section in (
        *(speed.pair, speed.threads, speed.speed, speed.cold, fit.fit, speed.pinned),
        *(speed.scaling, fit.memory, fit.limits, fit.sim, fit.verify, fit.busy),
        *(fit.overlap, speed.malloc, fit.tightest),
    )
}


@dataclass
class Plan:
    sections: list[str]
    traces: dict[str, str]
    pools: list[str]
    passes: int
    busy_passes: int
    rounds: int

    def study(self, runs: Runs, report: Report, rounds: int) -> Study:
        return Study(runs, report, self.traces, self.pools, self.passes, self.busy_passes, rounds)


def replace_file(path: Path, text: str) -> None:
    """Whole, so that a run that is killed leaves what it had."""
    partial = path.with_name(f"{path.name}.tmp")
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


@dataclass
class Results:
    setting: dict[str, Any]
    plan: Plan
    runs: Runs = field(default_factory=Runs)
    faults: dict[str, str] = field(default_factory=dict)  # the script's own, by section
    targets: list[Target] = field(default_factory=list)  # as of the last report

    def report(self) -> Report:
        report = Report(self.setting)
        for name in self.plan.sections:
            study, first = self.plan.study(self.runs, report, self.plan.rounds), len(report.tables)
            try:
                SECTIONS[name](study)
            except Exception as error:  # The other sections are still worth having.
                self.faults[name] = repr(error)
            if counts := " or ".join(map(str, sorted(study.rounds_made - {0}))):
                for table in report.tables[first:]:
                    table.note += f" Rounds: {counts}."
        report.failures = [[f"section {name}", "", error] for name, error in self.faults.items()]
        report.failures += [
            [allocator, Path(job.trace).name, str(run.figures["error"])]
            for (allocator, job), run in self.runs.made.items()
            if not run.finished and not run.out_of_memory
        ]
        self.targets = report.targets
        return report

    def save(self, folder: Path) -> None:
        data = {
            "format_version": FORMAT_VERSION,
            "setting": self.setting,
            "plan": vars(self.plan),
            "faults": self.faults,
            "targets": [asdict(target) | {"outcome": target.outcome} for target in self.targets],
            "runs": [
                {"allocator": allocator, "job": vars(job)} | run.figures
                for (allocator, job), run in self.runs.made.items()
            ],
        }
        replace_file(folder / "results.json", json.dumps(data))

    def write(self, folder: Path) -> str:
        """Writes all the files, and gives the Markdown."""
        report = self.report()
        self.save(folder)
        chart = draw(report)
        if chart:
            replace_file(folder / CHART, chart)
        markdown = report.markdown(CHART if chart else None)
        replace_file(folder / "results.md", markdown)
        return markdown


def parse(data: Any) -> Results:
    if data["format_version"] != FORMAT_VERSION:
        raise ValueError(f"its format_version is {data['format_version']!r}, not {FORMAT_VERSION}")
    results = Results(dict(data["setting"]), Plan(**data["plan"]), faults=dict(data["faults"]))
    if not 1 <= results.plan.rounds <= MAX_ROUNDS:
        raise ValueError(f"it has {results.plan.rounds} rounds")
    for entry in data["runs"]:
        figures = {key: value for key, value in entry.items() if key not in ("allocator", "job")}
        results.runs.made[entry["allocator"], Job(**entry["job"])] = Run(figures)
    # What cannot be drawn is refused before any file is replaced.
    report = results.report()
    report.markdown(draw(report))
    if new := results.faults.keys() - data["faults"].keys():
        raise ValueError(f"section {min(new)} fails with {results.faults[min(new)]}")
    return results


def load(path: Path) -> Results:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    try:
        return parse(json.loads(text))
    except KeyError as error:
        raise ValueError(f"{path} is not this benchmark's results: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"{path} is not this benchmark's results: {error}") from error
