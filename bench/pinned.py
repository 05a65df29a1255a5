"""Times pinned host memory through PyTorch: its own allocator, tuned and not, and devpool's.

Usage: PYTHONPATH=python python3 bench/pinned.py
"""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch

SIZE = (1 << 30) + 1
ROUNDS = 5
TARGET = 4
REGISTERING = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
ALLOCATORS = {
    "PyTorch": {},
    "PyTorch, registering on 8 threads": {"PYTORCH_CUDA_ALLOC_CONF": REGISTERING},
    "devpool": {"DEVPOOL_TORCH_PINNED": "on"},
}
PIN, HELD = "`pin_memory` of 1 GiB and a byte, ms", "It holds, MiB"


def seconds(work: Callable[[], object], cold: bool = False) -> float:
    """The median round. A cold one starts with nothing cached."""
    times = []
    for _ in range(ROUNDS):
        if cold:
            torch._C._host_emptyCache()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def held_mib() -> float:
    return float(torch.cuda.host_memory_stats()["allocated_bytes.current"]) / 2**20


def measure() -> dict[str, float]:
    source = torch.ones(SIZE, dtype=torch.uint8)
    card = source.cuda()
    found = {PIN: 1e3 * seconds(source.pin_memory, cold=True), HELD: held_mib()}

    def pinned(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    found["The allocation alone, ms"] = 1e3 * seconds(lambda: pinned(SIZE), cold=True)
    found["A copy of it to the card, GB/s"] = SIZE / 1e9 / seconds(lambda: card.copy_(pinned(SIZE)))

    def send_small(count: int = 5000) -> None:
        target = card[:4096]
        for _ in range(count):
            target.copy_(pinned(4096), non_blocking=True)

    found["4 KiB allocated, sent and dropped, µs"] = 1e6 * seconds(send_small) / 5000

    generator = random.Random(0)
    sizes = [generator.randrange(1 << 20, 48 << 20) for _ in range(200)]

    def send_batches() -> None:
        """As a loader does: four batches are ready ahead, and a step waits for its loss."""
        ahead = []
        for size in sizes:
            ahead.append(source[:size].pin_memory())
            if len(ahead) > 4:
                card[: len(ahead[0])].copy_(ahead.pop(0), non_blocking=True)[0].item()

    found["200 batches of 1 to 48 MiB from cold, ms"] = 1e3 * seconds(send_batches, cold=True)
    found["They hold, MiB"] = held_mib()
    return found


def in_new_process(variables: dict[str, str]) -> dict[str, float]:
    command = [sys.executable, __file__, "--worker"]
    return dict(json.loads(subprocess.check_output(command, env=os.environ | variables)))


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    if sys.argv[1:] == ["--worker"]:
        if "DEVPOOL_TORCH_PINNED" in os.environ:
            import devpool.torch

            devpool.torch.install()
        print(json.dumps(measure()))
        return 0
    os.environ.pop("DEVPOOL_TORCH_PINNED", None)
    results = {name: in_new_process(variables) for name, variables in ALLOCATORS.items()}
    print(f"| | {' | '.join(results)} |\n|---|{'--:|' * len(results)}")
    for row in results["devpool"]:
        print(f"| {row} | {' | '.join(f'{one[row]:,.1f}' for one in results.values())} |")
    ratio = results["PyTorch"][PIN] / results["devpool"][PIN]
    extra = results["devpool"][HELD] * 2**20 / SIZE - 1
    met = ratio >= TARGET and extra <= 0.01
    print(
        f"\ndevpool pins {ratio:.1f} times as fast and holds {extra:.1%} more than the size. That "
        f"{'meets' if met else 'misses'} the target of {TARGET} times and 1%."
    )
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
