"""Times cudaMalloc and cudaFree in an unmodified binary, alone and under `devpool run`.

Usage: make -C build bench/shim_loop && python3 bench/shim.py [BUILD_DIR]
"""

import statistics
import subprocess
import sys
from pathlib import Path

ROUNDS = 7
TARGET = 30
LOOPS = [
    ("cudaMalloc, 4 MiB", f"{4 << 20} device"),
    ("cudaMalloc, 256 MiB", f"{256 << 20} device"),
    ("cudaMalloc, 4 KiB", "4096 device"),
    ("cudaMallocHost, 4 MiB", f"{4 << 20} pinned"),
]


def time_pair(worker: "subprocess.Popen[str]", loop: str) -> float:
    assert worker.stdin and worker.stdout
    print(loop, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        sys.exit("the loop failed; it needs a GPU")
    return float(answer)


def main() -> int:
    build = Path(sys.argv[1] if len(sys.argv) > 1 else "build").resolve()
    prefixes = [[], [str(build / "devpool"), "run", "--limit", "8G", "--"]]
    workers = [
        subprocess.Popen(
            [*prefix, str(build / "bench/shim_loop")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for prefix in prefixes
    ]
    print("| Pair | Alone, µs | `devpool run`, µs | Times as fast |\n|---|--:|--:|--:|")
    ratios = []
    for name, loop in LOOPS:
        rounds = [[time_pair(worker, loop) for worker in workers] for _ in range(ROUNDS)]
        alone, pooled = (statistics.median(times) / 1000 for times in zip(*rounds, strict=True))
        ratios.append(alone / pooled)
        print(f"| {name} | {alone:.1f} | {pooled:.2f} | {ratios[-1]:.0f} |", flush=True)
    for worker in workers:
        worker.communicate()
    print(f"\nThe first row {'meets' if ratios[0] >= TARGET else 'misses'} its target of {TARGET}.")
    return int(ratios[0] < TARGET)


if __name__ == "__main__":
    sys.exit(main())
