"""Under `devpool run`, a refused allocation nulls its pointer, as the driver's does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))
PROGRAM = """
from ctypes import CDLL, byref, c_size_t, c_void_p

try:
    cuda = CDLL("libcuda.so.1")
except OSError:
    raise SystemExit(77)
if cuda.cuInit(0):
    raise SystemExit(77)
context, pitch, size = c_void_p(), c_size_t(), c_size_t(128 << 20)
assert not cuda.cuDevicePrimaryCtxRetain(byref(context), 0) and not cuda.cuCtxSetCurrent(context)
for call, *arguments in [
    (cuda.cuMemAlloc_v2, size),
    (cuda.cuMemAllocPitch_v2, byref(pitch), size, c_size_t(1), 4),
    (cuda.cuMemAllocManaged, size, 1),
    (cuda.cuMemAllocHost_v2, size),
    (cuda.cuMemHostAlloc, size, 0),
    (cuda.cuMemAllocAsync, size, None),
]:
    pointer = c_void_p(1)
    print(call(byref(pointer), *arguments), pointer.value)
"""


@pytest.mark.parametrize("driver", ["stand-in", "real"])
def test_a_refusal_nulls_the_pointer(driver, tmp_path):
    variables = {"DEVPOOL_DIR": str(tmp_path), "DEVPOOL_PINNED_LIMIT": "64M"}
    if driver == "stand-in":
        variables["LD_LIBRARY_PATH"] = str(BUILD / "tests/preload/.libs")
    command = [BUILD / "devpool", "run", "--limit", "64M", sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip(f"there is no {driver} driver with a GPU")
    assert done.stdout.splitlines() == ["2 None"] * 6, done.stderr
