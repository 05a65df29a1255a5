"""The time to allocate a tensor and free another, as PyTorch's C++ and its users' Python see it."""

import ctypes
import functools
import random
import time
from pathlib import Path

import torch
from torch.utils import cpp_extension

COUNT = 4096


def sizes_for(live: int) -> list[int]:
    """One tensor is always 1 MiB. Several are from 512 bytes to 32 MiB, evenly by logarithm."""
    generator = random.Random(0)
    return [int(2 ** generator.uniform(9, 25)) if live > 1 else 1 << 20 for _ in range(COUNT)]


@functools.cache
def compiled() -> ctypes.CDLL:
    path = cpp_extension.load(
        "devpool_tensor_calls",
        [str(Path(__file__).with_suffix(".cpp"))],
        extra_cflags=["-O2"],
        with_cuda=True,
        is_python_module=False,
    )
    return ctypes.CDLL(path)


def through_allocate(live: int, passes: int = 100) -> float:
    sizes, loop = (ctypes.c_size_t * COUNT)(*sizes_for(live)), compiled().replace_blocks
    start = time.perf_counter_ns()
    loop(sizes, *map(ctypes.c_size_t, (COUNT, live, passes)))
    return (time.perf_counter_ns() - start) / (COUNT * passes)


def through_new_empty(live: int, passes: int = 10) -> float:
    new_empty = torch.empty(1, dtype=torch.uint8, device="cuda").new_empty
    steps = [(i % live, size) for i, size in enumerate(sizes_for(live))] * passes
    tensors = [None] * live
    start = time.perf_counter_ns()
    for slot, size in steps:
        tensors[slot] = new_empty(size)
    return (time.perf_counter_ns() - start) / len(steps)


def nanoseconds(through: str, live: int) -> float:
    torch.cuda.init()
    return {"allocate": through_allocate, "new_empty": through_new_empty}[through](live)
