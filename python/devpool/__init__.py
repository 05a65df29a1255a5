"""A pooled GPU memory allocator.

The adapters are the modules devpool.torch, devpool.cupy, devpool.numba and devpool.rmm. Each has
an install(). A device is "cpu", "pinned", "gpu:N" or "sim:N", and None is the current GPU.
"""

import importlib
from typing import TYPE_CHECKING

from . import _native
from ._buffer import Buffer, BufferStats, from_dlpack
from ._errors import (
    BadPointerError,
    BusyError,
    ConfigError,
    Error,
    InvalidError,
    NoDeviceError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._limits import Limit, get_limit, set_limit
from ._observe import snapshot, tag
from ._pools import Device, Stats, TagStats, devices, reset_peaks, stats, tag_stats, trim
from ._side import Side
from ._sleep import RegionStats, offload, overflow, region, region_stats, sleep, wake

__version__: str = _native.library.devpool_version().decode()

__all__ = [
    "BadPointerError",
    "Buffer",
    "BufferStats",
    "BusyError",
    "ConfigError",
    "Device",
    "Error",
    "InvalidError",
    "Limit",
    "NoDeviceError",
    "OutOfMemoryError",
    "RegionStats",
    "Side",
    "Stats",
    "TagStats",
    "UnsupportedError",
    "devices",
    "from_dlpack",
    "get_include",
    "get_library",
    "get_limit",
    "offload",
    "overflow",
    "region",
    "region_stats",
    "reset_peaks",
    "set_limit",
    "sleep",
    "snapshot",
    "stats",
    "tag",
    "tag_stats",
    "trim",
    "wake",
]


def get_include() -> str:
    """The folder with the C and C++ headers, for building an extension."""
    return str(_native.include_dir)


def get_library() -> str:
    """The libdevpool that this process uses, for linking an extension."""
    return str(_native.library_path)


# An adapter imports its framework, so it is loaded when first named.
if TYPE_CHECKING:
    from . import cupy as cupy
    from . import numba as numba
    from . import rmm as rmm
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("cupy", "numba", "rmm", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
