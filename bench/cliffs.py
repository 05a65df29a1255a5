"""Uses in which a pool is easily slower or larger than PyTorch's own allocator.

Each allocator has a process of its own, and they take turns on the card.
"""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

from training import GIB, SETTINGS, Process, Worker, ask_all, header, in_turn, row

MIB = 1 << 20
WIDE_LIMIT = 60 * GIB


def in_turns(workers: Sequence[Process], rounds: int, *request: Any) -> dict[str, list[Any]]:
    answers: dict[str, list[Any]] = {worker.name: [] for worker in workers}
    for turn in range(rounds):
        for worker in in_turn(workers, turn):
            answers[worker.name].append(worker.ask(*request))
    return answers


def medians(answers: dict[str, list[Any]], key: str, scale: float = 1) -> list[str]:
    return [f"{statistics.median(a[key] for a in own) * scale:.2f}" for own in answers.values()]


def fill(workers: list[Worker], rounds: int) -> None:
    header("Filling 40 GiB, ms: tensors of", "Limit", *SETTINGS)
    for size in (GIB, 256 * MIB, 64 * MIB, 4 * MIB):
        for limit in (None, WIDE_LIMIT):
            answers = in_turns(workers, rounds, "fill", 40 * GIB, size, limit)
            row(f"{size // MIB} MiB", "60 GiB" if limit else "none", *medians(answers, "ms"))


def trim(workers: list[Worker], rounds: int) -> None:
    answers = in_turns(workers, rounds, "train_and_trim", WIDE_LIMIT)
    header("Training with empty_cache after each step, under 60 GiB", *SETTINGS)
    row("Step, ms", *medians(answers, "ms"))
    row("Peak reserved, GiB", *medians(answers, "peak_reserved", 1 / GIB))
    row("Held by the driver's figure after empty_cache, GiB", *medians(answers, "held", 1 / GIB))


def search(workers: list[Worker], rounds: int) -> None:
    ask_all(workers, "load_lightning")
    answers = in_turns(workers, rounds, "search_batch", 6 * GIB)
    header("Lightning's search for a batch size under 6 GiB", *SETTINGS)
    row("Seconds", *medians(answers, "ms", 1e-3))
    row("Batch", *(own[-1]["batch"] for own in answers.values()))


def fsdp2(workers: list[Worker], rounds: int) -> None:
    answers = in_turns(workers, rounds, "train_sharded", 12 * GIB)
    header("FSDP2 under 12 GiB", *SETTINGS)
    row("Step, ms", *medians(answers, "ms"))
    row("Peak live, GiB", *medians(answers, "peak_live", 1 / GIB))
    row("Peak reserved, GiB", *medians(answers, "peak_reserved", 1 / GIB))


def main() -> None:
    sections = {section.__name__: section for section in (fill, trim, search, fsdp2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    options = parser.parse_args()
    for name in options.sections:
        # What a pool has seen affects its choice of pages, so each section starts afresh.
        workers = [Worker(allocator, script="cliffs_worker.py") for allocator in SETTINGS]
        card = ask_all(workers, "card")["default"]
        if name == options.sections[0]:
            print(card, flush=True)
        sections[name](workers, options.rounds)
        for worker in workers:
            worker.process.communicate()


if __name__ == "__main__":
    main()
