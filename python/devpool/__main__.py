"""The devpool command: hands over to the native program."""

import os
import signal
import sys
from pathlib import Path

from . import _layout


def original_environment() -> dict[bytes, bytes]:
    """The variables without the LC_CTYPE that Python sets for itself in the C locale."""
    variables = dict(os.environb)
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return variables
    variables.pop(b"LC_CTYPE", None)
    return variables | {e[:8]: e[9:] for e in entries if e.startswith(b"LC_CTYPE=")}


def main() -> int:
    if sys.argv[1:2] == ["convert"]:
        os.environ.setdefault("PYTHON", sys.executable)
    # Python ignores these, and the program behind `devpool run` would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execve(_layout.COMMAND, ["devpool", *sys.argv[1:]], original_environment())
    except OSError as error:
        print(f"devpool: cannot run {_layout.COMMAND}: {error.strerror}", file=sys.stderr)
        return 3


if __name__ == "__main__":
    sys.exit(main())
