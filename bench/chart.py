"""The chart, as SVG: in each panel a row for each case, and a mark for each allocator."""

import math
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from report import Panel, Report, printable
from speed import RAW
from workers import ASYNC, CUB, DEVPOOL, EXPANDABLE, PYTORCH, RMM

WIDTH, MARGIN, LABELS, ROW = 860, 20, 140, 22
LEFT, RIGHT = MARGIN + LABELS, WIDTH - 2 * MARGIN
INK, FAINT, RULE = "#1f2328", "#59636e", "#dfe3e8"

CIRCLE = "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0z"
SQUARE = "M-4-4h8v8h-8z"
# The colours are Okabe and Ito's, and the shapes tell the marks apart without them.
MARKS = {
    DEVPOOL: (CIRCLE, "#0072b2", True),
    RAW: (CIRCLE, "#0072b2", False),
    PYTORCH: (SQUARE, "#d55e00", True),
    EXPANDABLE: (SQUARE, "#d55e00", False),
    ASYNC: ("M0-5l5 9h-10z", "#009e73", True),
    RMM: ("M0-5l5 5l-5 5l-5-5z", "#cc79a7", True),
    CUB: ("M-4-4l8 8m0-8l-8 8", INK, False),
}


def add(parent: Element, tag: str, **attributes: float | str) -> Element:
    names = {
        key.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
        for key, value in attributes.items()
    }
    return SubElement(parent, tag, names)


def write(svg: Element, text: str, x: float, y: float, **style: float | str) -> None:
    add(svg, "text", x=x, y=y + 4, **style).text = printable(text)


def mark(svg: Element, name: str, x: float, y: float) -> None:
    shape, colour, filled = MARKS[name]
    place = f"translate({x:.1f} {y:.1f})"
    fill = colour if filled else "none"
    add(svg, "path", d=shape, transform=place, fill=fill, stroke=colour, stroke_width=1.5)


def ticks(least: float, most: float) -> list[float]:
    """The steps 1, 2, 5, 10 and so on that enclose the values."""
    powers = range(math.floor(math.log10(least)) - 1, math.ceil(math.log10(most)) + 2)
    steps = [digit * 10.0**power for power in powers for digit in (1, 2, 5)]
    first = max(step for step in steps if step < least)
    last = min(step for step in steps if step > most)
    return [step for step in steps if first <= step <= last]


def draw_panel(svg: Element, panel: Panel, top: float) -> float:
    """Gives the height at which it ends."""
    values = [value for row in panel.rows.values() for value in row.values()]
    steps = ticks(min(values), max(values))

    def x_of(value: float) -> float:
        return LEFT + (RIGHT - LEFT) * math.log(value / steps[0]) / math.log(steps[-1] / steps[0])

    write(svg, panel.title, MARGIN, top, font_weight="bold")
    top += 14
    bottom = top + ROW * len(panel.rows)
    for step in steps:
        add(svg, "line", x1=x_of(step), x2=x_of(step), y1=top, y2=bottom, stroke=RULE)
        write(svg, f"{step:,g}", x_of(step), bottom + 10, text_anchor="middle", fill=FAINT)
    for index, (label, row) in enumerate(panel.rows.items()):
        y = top + ROW * (index + 0.5)
        add(svg, "line", x1=LEFT, x2=RIGHT, y1=y, y2=y, stroke=RULE)
        write(svg, label if len(label) <= 20 else f"{label[:19]}…", LEFT - 10, y, text_anchor="end")
        for name, value in reversed(row.items()):
            mark(svg, name, x_of(value), y)
    return bottom + 20


def draw(report: Report) -> str | None:
    """None if there is nothing to draw."""
    panels = [panel for panel in report.panels if panel.rows]
    if not panels:
        return None
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "fill": INK})
    svg.attrib |= {"font-family": "sans-serif", "font-size": "12"}
    add(svg, "title").text = printable(report.title)
    add(svg, "rect", width="100%", height="100%", fill="white")
    write(svg, report.title, MARGIN, 24, font_size=16, font_weight="bold")
    write(
        svg, "Medians, on logarithmic scales. Lower is better, unless said.", MARGIN, 46, fill=FAINT
    )

    x = MARGIN + 5.0
    for name in MARKS:
        if any(name in row for panel in panels for row in panel.rows.values()):
            mark(svg, name, x, 70)
            write(svg, name, x + 11, 70)
            x += 34 + 6.6 * len(name)
    y = 84.0
    for panel in panels:
        y = draw_panel(svg, panel, y + 20)

    height = f"{y + MARGIN / 2:.0f}"
    svg.attrib |= {"width": str(WIDTH), "height": height, "viewBox": f"0 0 {WIDTH} {height}"}
    indent(svg, space="")
    return tostring(svg, encoding="unicode") + "\n"
