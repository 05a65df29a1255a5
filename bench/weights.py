"""What the workers of sleep.py and swap.py share: tensors to move, and plain copies to beat."""

import itertools
from typing import Any

import torch
from cliffs_worker import milliseconds
from training_worker import Worker

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
# Mistral 7B in bfloat16: two tables of words, and then layers.
TABLES = (250 * MIB, 250 * MIB)
LAYER = (8 * KIB, 32 * MIB, 8 * MIB, 8 * MIB, 32 * MIB, 8 * KIB, 112 * MIB, 112 * MIB, 112 * MIB)
ROW_WORDS = 1024
ROW_BYTES = 8 * ROW_WORDS


def model_sizes(total: int) -> list[int]:
    sizes, left = [], total - total % ROW_BYTES
    wanted = itertools.chain(TABLES, itertools.cycle(LAYER))
    while left:
        sizes.append(min(next(wanted), left))
        left -= sizes[-1]
    return sizes


class Weights:
    """Random tensors. The host keeps each row's sum, so a check needs almost no room on the GPU."""

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.sums: list[Any] = []

    def add(self, size: int) -> None:
        tensor = torch.empty(size // ROW_BYTES, ROW_WORDS, dtype=torch.int64, device="cuda")
        self.tensors.append(tensor.random_(1 << 48))
        self.sums.append(tensor.sum(1).cpu())

    def change(self) -> None:
        """So that an old copy on the host would be noticed."""
        for tensor, sums in zip(self.tensors, self.sums, strict=True):
            tensor += 1
            sums += ROW_WORDS
        torch.cuda.synchronize()

    def intact(self) -> bool:
        pairs = zip(self.tensors, self.sums, strict=True)
        return all(torch.equal(tensor.sum(1).cpu(), sums) for tensor, sums in pairs)


class Link:
    """Copies between the GPU and pinned memory, through the same GiB again and again."""

    def __init__(self) -> None:
        self.host = torch.zeros(2, GIB, dtype=torch.uint8, pin_memory=True)
        self.gpu = torch.zeros(2, GIB, dtype=torch.uint8, device="cuda")
        self.streams = torch.cuda.Stream(), torch.cuda.Stream()
        self.copy(GIB, GIB)

    def copy(self, out_bytes: int, in_bytes: int) -> None:
        ways = (self.host[0], self.gpu[0], out_bytes), (self.gpu[1], self.host[1], in_bytes)
        for stream, (target, source, total) in zip(self.streams, ways, strict=True):
            with torch.cuda.stream(stream):
                for left in range(total, 0, -GIB):
                    target[:left].copy_(source[:left], non_blocking=True)


class Holder(Worker):
    def __init__(self, allocator: str) -> None:
        super().__init__(allocator)
        torch.set_num_threads(1)  # idle threads that spin would slow the worker that is timed
        self.weights = Weights()
        self.link: Link | None = None

    def start(self) -> str:
        torch.zeros(1, device="cuda").item()
        return self.card()

    def load(self, total: int) -> None:
        for size in model_sizes(total):
            self.weights.add(size)

    def change(self) -> None:
        self.weights.change()

    def intact(self) -> bool:
        return self.weights.intact()

    def plain_copies(self, out_bytes: int, in_bytes: int) -> float:
        """Milliseconds, with both ways running at once."""
        link = self.link = self.link or Link()
        return milliseconds(lambda: link.copy(out_bytes, in_bytes))
