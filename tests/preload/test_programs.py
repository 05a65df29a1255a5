"""Unmodified programs on a real card, each alone and then under `devpool run --limit`.

A program prints lines of a name and a number, and waits for a line after "started" and "full". By
then it has taken blocks of 64 MiB until it was refused, or had 1.5 GiB. With -s, the test prints
the figures. Where the driver has none for single processes, nothing else may be using the card.
"""

import importlib.util
import sys

import pytest
from shimmed import (
    DEVPOOL,
    HERE,
    MIB,
    PROGRAMS,
    Nvml,
    gpu_pool,
    has_gpu,
    needs_plain_shim,
    needs_shim,
)

pytestmark = [needs_shim, needs_plain_shim]
LIMIT = 1024 * MIB
UNLIMITED = 1536 * MIB
# What the driver may add by itself between the two stops.
DRIFT = 48 * MIB

JOBS = {
    "static": ("runtime-static", {}),
    "shared": ("runtime-shared", {}),
    "torch": ("torch", {}),
    "torch-expandable": ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
    "torch-async": ("torch", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    "cupy": ("cupy", {}),
    "jax": ("jax", {}),
}


def command_of(program):
    if not has_gpu():
        pytest.skip("there is no GPU")
    if (PROGRAMS / program).exists():
        return [PROGRAMS / program]
    if program.startswith("runtime") or not importlib.util.find_spec(program):
        pytest.skip(f"{program} is not there")
    return [sys.executable, HERE / f"jobs/with_{program}.py"]


def follow(label, start, command, variables):
    """What the program said, and at each stop what the driver and devpool said of it."""
    nvml = Nvml()
    before = nvml.used_by_all()
    program, said = start(*command, **variables), {}
    while line := program.hear():
        assert len(line.split()) == 2, line
        name, value = line.split()
        said[name] = float(value)
        if name in ("started", "full"):
            own = nvml.used_by(program.pid)
            used = said[f"driver_{name}"] = own or nvml.used_by_all() - before
            line += (
                f"; the driver counts {used / MIB:.0f} MiB for the {'process' if own else 'card'}"
            )
            if command[0] == DEVPOOL:
                pool = said[f"pool_{name}"] = gpu_pool(program.pid)
                line += f"; devpool stats {pool['reserved_bytes'] / MIB:.0f} MiB"
            program.tell("")
        print(f"{label}: {line}", flush=True)
    assert program.process.wait() == 0, said
    return said


@pytest.mark.parametrize("job", JOBS)
def test_it_is_held_to_the_limit(job, start):
    program, variables = JOBS[job]
    command = command_of(program)
    held = follow(job, start, [DEVPOOL, "run", "--limit", "1G", *command], variables)
    pool = held["pool_full"]
    uncounted = held["driver_started"] - held["pool_started"]["reserved_bytes"]
    # Alone, JAX would take three quarters of the card.
    variables = variables | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    alone = follow(f"{job} alone", start, command, variables)

    assert held["size"] == held["total"] == pool["limit_bytes"] == LIMIT < alone["total"]
    assert LIMIT // 2 < held["full"] <= pool["live_bytes"] <= pool["peak_reserved_bytes"] <= LIMIT
    assert alone["full"] == UNLIMITED
    assert abs(held["driver_full"] - uncounted - pool["reserved_bytes"]) <= DRIFT
    # The context and its kernels are all that is left out.
    assert 0 < uncounted <= alone["driver_full"] - UNLIMITED + DRIFT
    assert held.get("free_after_reset", LIMIT) == LIMIT
    for name in ("result", "started", "result_after"):
        assert held[name] == pytest.approx(alone[name], rel=1e-3), name
