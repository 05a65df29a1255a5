"""Tables, targets and the panels of the chart."""

from dataclasses import dataclass, field
from typing import Any

NOT_MEASURED = "-"
ELSEWHERE = "The cost of a limit in real PyTorch training is measured by `bench/training.py`."


def number(value: float | None, digits: int = 0) -> str:
    return NOT_MEASURED if value is None else f"{value:,.{digits}f}"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))


def escaped(text: str) -> str:
    return printable(text).replace("|", "\\|").replace("<", "&lt;")


@dataclass
class Target:
    text: str
    cases: dict[str, bool | None] = field(default_factory=dict)  # None: not measured
    shown: dict[str, str] = field(default_factory=dict)

    def mark(self, case: str, met: bool | None, shown: str) -> str:
        """Records one case, and gives its cell."""
        self.cases[case] = met
        self.shown[case] = shown
        return shown if met is None else f"{shown} ({'met' if met else '**missed**'})"

    @property
    def outcome(self) -> str:
        if False in self.cases.values():
            return "missed"
        return "met" if self.cases and all(self.cases.values()) else "not measured"

    def describe(self) -> str:
        missed = [
            f"{case} ({self.shown[case]})" if self.shown[case] else case
            for case, met in self.cases.items()
            if met is False
        ]
        if missed:
            return f"**missed** on {len(missed)} of {len(self.cases)}: {'; '.join(missed)}"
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
            return "| " + " | ".join(map(escaped, cells)) + " |"

        rows = [line(self.header), "|---" * len(self.header) + "|", *map(line, self.rows)]
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, "\n".join(rows)]))


@dataclass
class Panel:
    title: str
    rows: dict[str, dict[str, float]] = field(default_factory=dict)  # values by column

    def add(self, label: str, values: dict[str, float | None]) -> None:
        if known := {name: value for name, value in values.items() if value and value > 0}:
            self.rows[label] = known


@dataclass
class Report:
    setting: dict[str, Any]
    targets: list[Target] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    failures: list[list[str]] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"devpool on {self.setting['card']}"

    def target(self, text: str) -> Target:
        self.targets.append(Target(text))
        return self.targets[-1]

    def table(self, title: str, note: str, header: list[str]) -> Table:
        self.tables.append(Table(title, note, header))
        return self.tables[-1]

    def panel(self, title: str) -> Panel:
        self.panels.append(Panel(title))
        return self.panels[-1]

    def markdown(self, chart: str | None) -> str:
        targets = [[target.text, target.describe()] for target in self.targets]
        tables = [
            Table("Setting", "", ["", ""], [[k, str(v)] for k, v in self.setting.items() if v]),
            Table("Targets", ELSEWHERE, ["target", "outcome"], targets),
            *self.tables,
            Table("Failures", "", ["what", "trace", "error"], self.failures),
        ]
        parts = [f"# {escaped(self.title)}", f"![The tables below, drawn]({chart})" * bool(chart)]
        parts += [table.markdown() for table in tables if table.rows]
        return "\n\n".join(filter(None, parts)) + "\n"
