"""Compiles devpool's PyTorch adapter ahead of time, as for a container image. It needs no GPU.

The adapter goes into DEVPOOL_CACHE_DIR, or ~/.cache/devpool. Jobs must see the same folder.
"""

import argparse
import sys

from devpool.torch import AdapterError, install
from devpool.torch._build import cache_folder


def main() -> str | None:
    parser = argparse.ArgumentParser(prog="python -m devpool.torch", description=__doc__)
    parser.add_argument(
        "--pinned", action="store_true", default=None, help="also the adapter for pinned memory"
    )
    pinned = parser.parse_args().pinned
    try:
        install(pinned=pinned)
    except ModuleNotFoundError as error:
        return f"devpool: {error}; install PyTorch for {sys.executable} first"
    except AdapterError as error:
        return f"devpool: {error}"
    print(f"The adapter is ready in {cache_folder()}")
    return None


if __name__ == "__main__":
    sys.exit(main())
