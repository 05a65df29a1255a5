"""What the ABI comparison lets through, on a small library."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("abidw"), reason="libabigail is missing")

ABI = Path(__file__).resolve().parents[2] / "abi" / "abi.py"
HEADER = """
typedef enum kind { FIRST, SECOND } kind;
typedef struct options { unsigned long struct_size; long limit; int flags; } options;
typedef struct handle { char bytes[8]; } handle;
typedef struct pool pool;
"""
PRIVATE = "struct pool { int hidden; };"
SOURCE = """
#include "include/api.h"
#include "api.h"
int make(const options *o, pool *p, kind k) { return 0; }
int send(handle *h) { return 0; }
"""


def run(action, folder, baseline, old="", new=""):
    assert old in HEADER + PRIVATE + SOURCE
    (folder / "include").mkdir(parents=True)
    (folder / "include" / "api.h").write_text(HEADER.replace(old, new))
    (folder / "api.h").write_text(PRIVATE.replace(old, new))
    (folder / "api.c").write_text(SOURCE.replace(old, new))
    subprocess.run(["cc", "-g", "-shared", "-fPIC", "api.c", "-o", "a.so"], cwd=folder, check=True)
    command = [sys.executable, ABI, action, folder / "a.so", folder / "include", baseline]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("int send", "int added(void) { return 0; }\nint send", True),
        ("SECOND", "SECOND, THIRD", True),
        ("int flags;", "int flags; long added;", True),
        ("int hidden;", "long other; int hidden;", True),
        ("int flags;", "int flags; int in_padding;", False),
        ("long limit;", "long added; long limit;", False),
        ("long limit; int flags;", "double limit; int flags; long added;", False),
        ("long limit; int flags;", "long limit;", False),
        ("char bytes[8];", "char bytes[8]; long added;", False),
        ("FIRST, SECOND", "FIRST, ADDED, SECOND", False),
        ("int send", "int renamed", False),
        ("handle *h", "handle *h, int more", False),
    ],
)
def test_additions_pass_and_breaks_fail(tmp_path, old, new, allowed):
    baseline = tmp_path / "released.abi"
    assert run("refresh", tmp_path / "old", baseline).returncode == 0
    result = run("check", tmp_path / "new", baseline, old, new)
    assert result.stderr == ""
    assert result.stdout.endswith(f"{'keeps to' if allowed else 'breaks'} released.abi\n")
    assert result.returncode == (not allowed)
