"""Runs programs under the shim of the build in BUILD_DIR."""

import ctypes
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build")).resolve()
DEVPOOL = BUILD / "devpool"
SHIM = BUILD / ".libs/libdevpool-preload.so"
PROGRAMS = BUILD / "tests/preload"
CASES = PROGRAMS / "cases"
STAND_IN = PROGRAMS / ".libs"
MIB = 1 << 20
OUT_OF_MEMORY = "2"

SANITIZED = SHIM.exists() and any(s in SHIM.read_bytes() for s in (b"libasan", b"libtsan"))
needs_shim = pytest.mark.skipif(not CASES.exists(), reason="this build has no shim, or no tests")
needs_plain_shim = pytest.mark.skipif(
    SANITIZED, reason="a sanitized shim cannot be loaded into the system's programs"
)


@cache
def has_gpu():
    ask = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0))"
    return subprocess.run([sys.executable, "-c", ask], capture_output=True).returncode == 0


def on_stand_in(**variables):
    return {"LD_LIBRARY_PATH": str(STAND_IN)} | variables


def run(*command, status=0, stdin="", cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | variables,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Sanitizer" not in done.stderr and "runtime error" not in done.stderr, done.stderr
    return done


def stats():
    return json.loads(run(DEVPOOL, "stats", "--json").stdout)


def process_stats(pid):
    (process,) = (p for p in stats()["processes"] if p["pid"] == pid)
    return process


def gpu_pool(pid):
    (pool,) = (p for p in process_stats(pid)["pools"] if p["device"] == "gpu:0")
    return pool


class Talker:
    """A program that answers a line with a line."""

    def __init__(self, *command, **variables):
        self.process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )
        self.pid = self.process.pid

    def tell(self, line):
        print(line, file=self.process.stdin, flush=True)

    def hear(self):
        return self.process.stdout.readline().strip()

    def ask(self, line):
        self.tell(line)
        return self.hear()


class Nvml:
    """The driver's own figures, read by a process that has no shim."""

    def __init__(self):
        self.library = ctypes.CDLL("libnvidia-ml.so.1")
        count = ctypes.c_uint()
        assert self.library.nvmlInit_v2() == 0
        assert self.library.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
        self.cards = [ctypes.c_void_p() for _ in range(count.value)]
        for index, card in enumerate(self.cards):
            assert self.library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card)) == 0

    def used_by(self, pid):
        """None where the driver lists processes under other ids, as in some containers."""
        for card in self.cards:
            count, rows = ctypes.c_uint(512), (ctypes.c_uint64 * 3 * 512)()
            listing = self.library.nvmlDeviceGetComputeRunningProcesses_v3
            for row in [] if listing(card, ctypes.byref(count), rows) else rows[: count.value]:
                if row[0] & 0xFFFFFFFF == pid and 0 < row[1] < 1 << 62:
                    return row[1]
        return None

    def used_by_all(self):
        memory = (ctypes.c_uint64 * 3)()
        return sum(
            memory[2] for c in self.cards if not self.library.nvmlDeviceGetMemoryInfo(c, memory)
        )
