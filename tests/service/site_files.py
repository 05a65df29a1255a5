"""The build in BUILD_DIR, and the operator's files."""

import os
import shutil
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
DEPLOY = HERE.parents[1] / "deploy"
BUILD = Path(os.environ.get("BUILD_DIR", HERE.parents[1] / "build")).resolve()
DEVPOOL = BUILD / "devpool"
CASES = BUILD / "tests/preload/cases"
PUPPET = BUILD / "tests/service/puppet"
OUT_OF_MEMORY = "2"

SANITIZED = DEVPOOL.exists() and any(s in DEVPOOL.read_bytes() for s in (b"libasan", b"libtsan"))
needs_shim = pytest.mark.skipif(
    SANITIZED or not CASES.exists(), reason="needs a shim that the system's programs can load"
)


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def edited(name, folder, changes):
    """A copy of a file of deploy/, with the changes that its operator would make."""
    copy = Path(shutil.copy(DEPLOY / name, folder))
    text = copy.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    copy.write_text(text)
    return copy


def eventually(condition):
    deadline = time.monotonic() + 90
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
