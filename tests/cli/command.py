"""Runs the command of the build in BUILD_DIR."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
EXAMPLE_TRACE = ROOT / "examples/traces/llama_generate.csv.xz"
HEADER = "Thread,Time,Action,Pointer,Size,Stream\n"
MIB = 1 << 20
# Means something to HTML, JSON, metrics and terminals, and ends in a byte that is not UTF-8.
NASTY = '</script><img src=x onerror=alert(1)>"\\\x1b[2J\x9b\u20ac\udcff'


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)


def environment(**variables: str) -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith("DEVPOOL_")} | variables


def devpool(*args: object, stdin: str | bytes = b"", status: int = 0, **variables: str) -> Outcome:
    done = subprocess.run(
        [BUILD / "devpool", *map(str, args)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=environment(**variables),
    )
    out, err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    assert done.returncode == status, err
    # A sanitizer exits with 1 too.
    assert "Sanitizer" not in err and "runtime error" not in err, err
    return Outcome(done.returncode, out, err)


def replay(log: str | bytes, *args: object, status: int = 0, **variables: str) -> Outcome:
    """On sim:0, unless the arguments name another device."""
    command = ("replay", "-", "--device", "sim:0", "--json", *args)
    return devpool(*command, stdin=log, status=status, **variables)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def row(action: str, pointer: int, size: int, stream: int = 0, thread: int = 1) -> str:
    return f"{thread},12:00:00.000001,{action},{pointer:#x},{size},{stream:#x}\n"
