"""Tables and targets, written out as JSON and Markdown."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

NOT_MEASURED = "-"


def number(value: float | None, digits: int = 0) -> str:
    return NOT_MEASURED if value is None else f"{value:,.{digits}f}"


@dataclass
class Target:
    text: str
    cases: dict[str, bool | None] = field(default_factory=dict)  # None: not measured

    def mark(self, case: str, met: bool | None, shown: str) -> str:
        """Records one case, and gives its cell."""
        self.cases[case] = met
        return shown if met is None else f"{shown} ({'met' if met else '**missed**'})"

    @property
    def outcome(self) -> str:
        if False in self.cases.values():
            return "missed"
        return "met" if self.cases and all(self.cases.values()) else "not measured"

    def describe(self) -> str:
        missed = [case for case, met in self.cases.items() if met is False]
        if missed:
            return f"**missed** on {', '.join(missed)}"
        met = sum(map(bool, self.cases.values()))
        if not met:
            return "not measured"
        return f"met on {met} of {len(self.cases)}" + (
            "" if met == len(self.cases) else "; the rest not measured"
        )


@dataclass
class Table:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]] = field(default_factory=list)

    def markdown(self) -> str:
        def line(cells: list[str]) -> str:
            return "| " + " | ".join(" ".join(c.split()).replace("|", "\\|") for c in cells) + " |"

        rows = [line(self.header), "|---" * len(self.header) + "|", *map(line, self.rows)]
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, "\n".join(rows)]))


@dataclass
class Report:
    folder: Path
    setting: dict[str, Any]
    targets: list[Target] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    runs: list[dict[str, Any]] = field(default_factory=list)

    def target(self, text: str) -> Target:
        self.targets.append(Target(text))
        return self.targets[-1]

    def table(self, title: str, note: str, header: list[str]) -> Table:
        self.tables.append(Table(title, note, header))
        return self.tables[-1]

    def markdown(self) -> str:
        targets = [[target.text, target.describe()] for target in self.targets]
        failures = [
            [run["allocator"], Path(run["job"]["trace"]).name, run["error"]]
            for run in self.runs
            if not run["finished"] and not run.get("out_of_memory")
        ]
        tables = [
            Table("Setting", "", ["", ""], [[k, str(v)] for k, v in self.setting.items() if v]),
            Table("Targets", "", ["target", "outcome"], targets),
            *self.tables,
            Table("Failures", "", ["allocator", "trace", "error"], failures),
        ]
        parts = [table.markdown() for table in tables if table.rows]
        return "\n\n".join([f"# devpool on {self.setting['card']}", *parts]) + "\n"

    def write(self) -> None:
        """Replaces both files whole, so a run that is killed leaves what it had."""
        data = {
            "format_version": 1,
            "setting": self.setting,
            "targets": [asdict(target) | {"outcome": target.outcome} for target in self.targets],
            "runs": self.runs,
        }
        for name, text in (("results.json", json.dumps(data)), ("results.md", self.markdown())):
            partial = self.folder / f"{name}.tmp"
            partial.write_text(text, errors="replace")
            partial.replace(self.folder / name)
