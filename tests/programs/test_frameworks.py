"""Real frameworks give, bit for bit, the results that they give under PyTorch's allocator."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from launch import launch, needs

MIB = 1 << 20
JOBS = {
    "trainer": ("transformers", "peft", "accelerate"),
    "generate": ("transformers",),
    "fsdp2": ("transformers",),
    "lightning": ("transformers", "lightning"),
}
# `devpool run` also counts what cuBLAS and NCCL allocate for themselves.
LIBRARIES = {"fsdp2": 1024 * MIB}


@pytest.mark.parametrize("job", JOBS)
def test_the_results_are_the_same(job):
    needs(*JOBS[job])
    stock = launch("stock", "frameworks.py", job)
    tight = int(1.05 * stock["peak_live"]) + 16 * MIB
    ways = [("install", None), ("install", tight), ("run", tight + LIBRARIES.get(job, 128 * MIB))]
    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(launch, way, "frameworks.py", job, limit=cap) for way, cap in ways]
    for (way, limit), run in zip(ways, runs, strict=True):
        assert run.result()["results"] == stock["results"], (way, limit)
        assert not limit or run.result()["peak_reserved"] <= limit
