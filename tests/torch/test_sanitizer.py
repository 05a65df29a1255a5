"""compute-sanitizer sees a pool's blocks."""

import re
import shutil
import subprocess
import sys

import pytest
from common import SCRIPTS, needs_card


@needs_card
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
def test_overruns_and_uses_after_free_are_reported_and_nothing_else():
    tool = ["compute-sanitizer", "--destroy-on-device-error", "kernel", "--show-backtrace", "no"]
    result = subprocess.run(
        [*tool, sys.executable, SCRIPTS / "mistakes.py"],
        capture_output=True,
        text=True,
        check=False,
    )
    said = result.stdout + result.stderr
    made = re.findall(r"^mistake (0x\w+)", said, re.M)
    assert len(made) == 4, said
    assert re.findall(r"(?:Access|Address)(?: to| at)? (0x\w+) is out of bounds", said) == made, (
        said
    )
    assert "ERROR SUMMARY: 4 errors" in said
