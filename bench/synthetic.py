"""Traces that the benchmark makes up. Each is known by a name that says all about it."""

import random
from collections.abc import Iterator
from pathlib import Path

PREFIX = "synthetic:"

Row = tuple[str, int, int]  # an action, a block's number, its size


def pair_trace(size: int, pairs: int) -> str:
    """Allocates and frees one block again and again."""
    return f"{PREFIX}pair-{size}-{pairs}"


def mixed_trace(live: int, allocations: int) -> str:
    """Replaces live blocks at random, with sizes from 256 bytes to 4 MiB, even in the logarithm."""
    return f"{PREFIX}mixed-{live}-{allocations}"


def growth_trace(size: int, blocks: int) -> str:
    """Only allocates."""
    return f"{PREFIX}growth-{size}-{blocks}"


def pair_rows(size: int, pairs: int) -> Iterator[Row]:
    for _ in range(pairs):
        yield from (("allocate", 0, size), ("free", 0, size))


def mixed_rows(live: int, allocations: int) -> Iterator[Row]:
    chance = random.Random(1)
    sizes: dict[int, int] = {}
    for count in range(allocations):
        block = count if count < live else int(chance.random() * live)
        if block in sizes:
            yield "free", block, sizes[block]
        sizes[block] = int(2 ** chance.uniform(8, 22))
        yield "allocate", block, sizes[block]
    yield from (("free", block, size) for block, size in sizes.items())


def growth_rows(size: int, blocks: int) -> Iterator[Row]:
    yield from (("allocate", block, size) for block in range(blocks))


KINDS = {"pair": pair_rows, "mixed": mixed_rows, "growth": growth_rows}


def write_trace(name: str, folder: Path) -> str:
    """The trace's path. A synthetic one is written on first use, all on one created stream."""
    if not name.startswith(PREFIX):
        return name
    path = folder / f"{name.removeprefix(PREFIX)}.csv"
    if not path.exists():
        kind, first, second = path.stem.split("-")
        lines = (
            f"{action},{(block + 1) << 32:#x},{size},0x10\n"
            for action, block, size in KINDS[kind](int(first), int(second))
        )
        path.write_text("Action,Pointer,Size,Stream\n" + "".join(lines))
    return str(path)
