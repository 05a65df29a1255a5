"""Starts a script of this folder on a GPU, under PyTorch's own allocator or under devpool."""

import ctypes
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve()
PYTHON = os.environ.get("TORCH_PYTHON", sys.executable)
INSTALL_AND_RUN = """
import os, runpy, sys, devpool.torch
devpool.torch.install()
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def needs(*packages):
    if not has_gpu():
        pytest.skip("there is no GPU")
    probe = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    if subprocess.run([PYTHON, "-c", probe, "torch", *packages]).returncode:
        pytest.skip(f"{PYTHON} lacks one of: torch {' '.join(packages)}")


def launch(way, script, *arguments, limit=None):
    """The JSON on the script's last line. `way` is "stock", "install" or "run"."""
    variables = os.environ | {
        "BUILD_DIR": str(BUILD),
        "PYTHONPATH": str(HERE.parents[1] / "python"),
    }
    variables.setdefault("DEVPOOL_CACHE_DIR", str(BUILD / "tests/torch/cache"))
    command = [PYTHON, HERE / script, *map(str, arguments)]
    if way == "install":
        command[1:1] = ["-c", INSTALL_AND_RUN]
        variables |= {"DEVPOOL_GPU_LIMIT": str(limit)} if limit else {}
    elif way == "run":
        flags = ["--limit", str(limit)] if limit else []
        command[:0] = [BUILD / "devpool", "run", "--torch", *flags, "--"]
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    said = json.loads(done.stdout.splitlines()[-1])
    assert said["allocator"] == ("native" if way == "stock" else "devpool")
    return said
