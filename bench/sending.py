"""Sending tensors to another process, with devpool beside PyTorch's own allocator.

Each allocator has a sender and a receiver, and the pairs take turns on the card.
"""

import argparse
import os
import pickle
import statistics
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing
from training import SETTINGS, header, row

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
CASES = {
    "256 of 32 MiB": [32 * MIB] * 256,
    "1 of 4 GiB": [4 * GIB],
    "1,500 of 2 KiB": [2 * KIB] * 1500,
    "400 of 3 to 23 MiB": [3 * MIB + n * 7919 % 400 * 50 * KIB for n in range(400)],
}
LIMIT = 16 * GIB
STALL_CYCLES = 200_000_000
COLUMNS = ("Send, ms", "Of that, opening", "Send again", "Drop all")


def since(start: float) -> float:
    return (time.perf_counter() - start) * 1e3


class Side:
    def __init__(self, allocator: str, other: Connection) -> None:
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[allocator]
        if allocator == "devpool":
            import devpool.torch

            devpool.torch.install()
        self.other = other
        self.tensors: list[torch.Tensor] = []
        self.total = torch.cuda.get_device_properties(0).total_memory

    def make(self, sizes: list[int], limited: bool) -> None:
        """On new memory, which has never been exported."""
        self.tensors.clear()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(LIMIT / self.total if limited else 1.0)
        for n, size in enumerate(sizes):
            self.tensors.append(torch.full((size,), n % 251, dtype=torch.uint8, device="cuda"))
        torch.cuda.synchronize()

    def send(self) -> float:
        start = time.perf_counter()
        self.other.send_bytes(ForkingPickler.dumps(self.tensors))
        self.other.recv()
        return since(start)

    def receive(self) -> float:
        message = self.other.recv_bytes()
        start = time.perf_counter()
        self.tensors = pickle.loads(message)
        elapsed = since(start)
        self.other.send(None)
        return elapsed

    def drop(self) -> float:
        ends = torch.stack([tensor[i] for tensor in self.tensors for i in (0, -1)]).tolist()
        assert ends == [n // 2 % 251 for n in range(len(ends))], "other bytes arrived"
        start = time.perf_counter()
        self.tensors.clear()
        return since(start)

    def drop_beside_busy_stream(self) -> float:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(STALL_CYCLES)
        start = time.perf_counter()
        del self.tensors[len(self.tensors) // 2]
        elapsed = since(start)
        torch.cuda.synchronize()
        self.tensors.clear()
        return elapsed


def serve(allocator: str, orders: Connection, other: Connection) -> None:
    side = Side(allocator, other)
    for name, arguments in iter(orders.recv, None):
        orders.send(getattr(side, name)(*arguments))


class Pair:
    def __init__(self, allocator: str) -> None:
        spawn = torch.multiprocessing.get_context("spawn")
        self.orders = []
        for other in spawn.Pipe():
            here, there = spawn.Pipe()
            spawn.Process(target=serve, args=(allocator, there, other), daemon=True).start()
            self.orders.append(here)
        self.sender, self.receiver = self.orders

    def ask(self, side: Connection, name: str, *arguments: Any) -> Any:
        side.send((name, arguments))
        return side.recv()

    def hand_over(self) -> tuple[float, float]:
        self.receiver.send(("receive", ()))
        return self.ask(self.sender, "send"), self.receiver.recv()

    def measure(self, sizes: list[int], limited: bool) -> list[float]:
        self.ask(self.sender, "make", sizes, limited)
        first, opening = self.hand_over()
        dropping = self.ask(self.receiver, "drop")
        again, _ = self.hand_over()
        self.ask(self.receiver, "drop")
        self.ask(self.sender, "make", [], False)
        return [first, opening, again, dropping]

    def measure_drop(self, sizes: list[int]) -> float:
        self.ask(self.sender, "make", sizes, False)
        self.hand_over()
        elapsed: float = self.ask(self.receiver, "drop_beside_busy_stream")
        self.ask(self.sender, "make", [], False)
        return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    rounds = range(max(1, parser.parse_args().rounds))
    pairs = {allocator: Pair(allocator) for allocator in SETTINGS}
    for pair in pairs.values():
        pair.measure([KIB, 32 * MIB], False)
        pair.measure_drop([KIB])

    header("Tensors", "Limit", "Allocator", *COLUMNS)
    for case, sizes in CASES.items():
        for limited in (False, True):
            runs = [[pair.measure(sizes, limited) for pair in pairs.values()] for _ in rounds]
            for allocator, own in zip(pairs, zip(*runs, strict=True), strict=True):
                figures = (f"{statistics.median(column):.1f}" for column in zip(*own, strict=True))
                row(case, f"{LIMIT // GIB} GiB" if limited else "none", allocator, *figures)

    header("Dropping one tensor while another stream is busy, ms", *pairs)
    for case, sizes in {
        "One of 300 of 100 KiB": [100 * KIB] * 300,
        "The only one, of 100 KiB": [100 * KIB],
        "One of 8 of 32 MiB": [32 * MIB] * 8,
    }.items():
        row(case, *(f"{pair.measure_drop(sizes):.2f}" for pair in pairs.values()))
    for pair in pairs.values():
        for side in pair.orders:
            side.send(None)


if __name__ == "__main__":
    main()
