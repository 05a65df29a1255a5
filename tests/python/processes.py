"""Runs programs against the checkout's package and the build in BUILD_DIR."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
MIB = 1 << 20


def run(*command, status=0, stdin=b"", cwd=None, **variables):
    """Gives the output and the messages. A variable of None is left out."""
    env = {k: v for k, v in os.environ.items() if not k.startswith("DEVPOOL_")} | variables
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        cwd=cwd,
        env={k: str(v) for k, v in env.items() if v is not None},
        timeout=600,
    )
    out, err = (text.decode(errors="replace") for text in (done.stdout, done.stderr))
    assert done.returncode == status, out + err
    return out, err


def python(*arguments, **options):
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    return run(sys.executable, *arguments, **{"PYTHONPATH": path, "BUILD_DIR": BUILD} | options)


def script(source, **options):
    """Runs on a simulated card, which reports races on standard error. Gives the output."""
    out, err = python("-c", textwrap.dedent(source), **{"DEVPOOL_RUNTIME": "sim"} | options)
    assert err == ""
    return out


def command(*arguments, **options):
    return run(BUILD / "devpool", *arguments, **options)
