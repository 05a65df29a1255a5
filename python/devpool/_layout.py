"""Where the native parts are: inside the package, or in a checkout's build directory."""

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
SONAME = "libdevpool.so.0"

if (PACKAGE / "_prefix").is_dir():
    _prefix = PACKAGE / "_prefix"
    COMMAND = _prefix / "bin" / "devpool"
    LIBRARY = _prefix / "lib" / SONAME
    GLUE = _prefix / "lib" / "devpool" / "python-glue.so"
    INCLUDE = _prefix / "include"
else:
    _root = PACKAGE.parents[1]
    _build = Path(os.environ.get("BUILD_DIR") or _root / "build").resolve()
    COMMAND = _build / "devpool"
    LIBRARY = _build / ".libs" / SONAME
    GLUE = _build / "python" / ".libs" / "python-glue.so"
    INCLUDE = _root / "include"
