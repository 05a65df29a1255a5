"""The shared library as other programs meet it."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = Path(os.environ.get("BUILD_DIR", ROOT / "build")) / ".libs" / "libdevpool.so"

PROGRAM = """
import ctypes, sys
def address(library, name):
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value
before = address(ctypes.CDLL(None), "malloc")
devpool = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
assert address(ctypes.CDLL(None), "malloc") == before
assert address(devpool, "malloc") == address(ctypes.CDLL("libc.so.6"), "malloc")
pool, block = ctypes.c_void_p(), ctypes.c_void_p()
assert devpool.devpool_default_pool(b"cpu", ctypes.byref(pool)) == 0
assert devpool.devpool_pool_alloc(pool, ctypes.c_size_t(1000), None, ctypes.byref(block)) == 0
ctypes.memset(block, 7, 1000)
assert block.value % 64 == 0
assert devpool.devpool_pool_free(pool, block, None) == 0
assert devpool.devpool_pool_trim(pool, ctypes.c_size_t(0)) == 0
print("loaded")
"""


def test_dlopen_works_and_leaves_malloc_alone():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, LIBRARY], capture_output=True, text=True, check=False
    )
    assert (result.stdout, result.stderr, result.returncode) == ("loaded\n", "", 0)


def test_exactly_the_public_functions_are_exported():
    headers = "".join(path.read_text() for path in (ROOT / "include" / "devpool").glob("*.h"))
    declared = set(re.findall(r"^DEVPOOL_API [^;(]*?(devpool_\w+)\(", headers, re.MULTILINE))
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)
    assert set(re.findall(r" [^A] (\w+)", symbols)) - {"devpool_preload_hook"} == declared
