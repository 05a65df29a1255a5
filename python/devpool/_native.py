"""Loads libdevpool, and declares its functions. Calls into it release the GIL."""

import atexit
import ctypes
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_double, c_int, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as pointer
from pathlib import Path
from typing import Any

from . import _layout
from ._errors import InvalidError, error_of

SIZE_MAX = c_size_t(-1).value
NO_STREAM = SIZE_MAX


class Sized(ctypes.Structure):
    """A struct whose first member is its size."""

    def __init__(self, **members: Any) -> None:
        super().__init__(ctypes.sizeof(self), **members)


def _members(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class PoolStats(Sized):
    _fields_ = (
        *_members(c_size_t, "struct_size live_bytes peak_live_bytes reserved_bytes"),
        *_members(c_size_t, "peak_reserved_bytes limit_bytes free_bytes largest_free_bytes"),
        *_members(c_size_t, "stranded_bytes pending_bytes"),
        *_members(c_uint64, "live_blocks allocations hits failures driver_calls page_moves"),
        *_members(c_uint64, "events device_events stream_waits host_waits pageable"),
        ("hit_rate", c_double),
        *_members(c_uint64 * 48, "bucket_allocations bucket_live_blocks bucket_live_bytes"),
        ("bucket_free_ranges", c_uint64 * 48),
        ("shortages", c_uint64),
        *_members(c_size_t, "asleep_bytes host_bytes host_copy_bytes"),
        *_members(c_size_t, "overflow_bytes peak_overflow_bytes"),
    )


class RegionStats(Sized):
    _fields_ = (
        *_members(c_size_t, "struct_size live_bytes reserved_bytes asleep_bytes host_bytes"),
        *_members(c_size_t, "host_copy_bytes copied_bytes"),
    )


class TagStats(Sized):
    _fields_ = (
        *_members(c_size_t, "struct_size live_bytes peak_live_bytes"),
        ("live_blocks", c_uint64),
        ("tag", c_char * 128),
    )


class LimitInfo(Sized):
    _fields_ = (
        *_members(c_size_t, "struct_size limit_bytes held_bytes peak_held_bytes"),
        *_members(c_size_t, "charged_bytes context_bytes"),
    )


class DeviceInfo(Sized):
    _fields_ = (
        *_members(c_size_t, "struct_size total_bytes"),
        ("name", c_char * 32),
        ("description", c_char * 128),
        ("uuid", c_char * 48),
    )


class BufferOptions(Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("flags", c_uint),
        *_members(pointer, "host_pool device_pool workspace"),
    )


class BufferInfo(Sized):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", c_char * 32),
        ("type", c_int),
        ("allocated", c_bool * 2),
        *_members(c_bool, "spillable address_out"),
        ("length", c_size_t),
        ("stale_bytes", c_size_t * 2),
        ("acquires", c_size_t),
        *_members(c_uint64, "uploads uploaded_bytes downloads downloaded_bytes spills"),
    )


_out = POINTER(pointer)
_size_out = POINTER(c_size_t)
_export = (pointer, c_int, c_uint, POINTER(ctypes.c_int64), c_size_t, pointer, _out)

# The functions that return a status, without "devpool_", and their arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "device_at": (c_size_t, POINTER(DeviceInfo)),
    "default_pool": (c_char_p, _out),
    "pool_alloc": (pointer, c_size_t, pointer, _out),
    "pool_free": (pointer, pointer, pointer),
    "pool_use": (pointer, pointer, pointer),
    "pool_trim": (pointer, c_size_t),
    "pool_grant_peer": (pointer, c_char_p),
    "pool_get_stats": (pointer, POINTER(PoolStats)),
    "pool_get_tag_stats": (pointer, c_size_t, POINTER(TagStats)),
    "pool_reset_peaks": (pointer,),
    "pool_alloc_aligned": (pointer, c_size_t, c_size_t, pointer, _out),
    "device_reset": (),
    "share_export": (pointer, pointer, pointer),
    "share_import": (pointer, _out, _size_out),
    "share_close": (pointer,),
    "mem_get_info": (_size_out, _size_out),
    "limit_get": (c_char_p, POINTER(LimitInfo)),
    "limit_set": (c_char_p, c_size_t),
    "tag_push": (c_char_p,),
    "tag_pop": (),
    "region_push": (c_char_p,),
    "region_push_none": (),
    "region_pop": (),
    "region_get_stats": (c_char_p, POINTER(RegionStats)),
    "sleep": (c_char_p, c_uint),
    "offload": (c_char_p,),
    "wake": (c_char_p,),
    "overflow_set": (c_size_t, _size_out),
    "snapshot_write": (c_char_p,),
    "queue_wrap": (c_char_p, pointer, _out),
    "queue_active": (c_char_p, _out),
    "queue_wait": (pointer,),
    "stream_wait_queue": (pointer, pointer),
    "buffer_create": (c_char_p, c_int, c_size_t, POINTER(BufferOptions), _out),
    "buffer_view": (pointer, c_size_t, c_size_t, _out),
    "buffer_destroy": (pointer,),
    "buffer_sync": (pointer, c_int, c_uint, pointer),
    "buffer_prefetch": (pointer, pointer),
    "buffer_clone": (pointer, pointer, _out),
    "buffer_zero": (pointer, pointer),
    "buffer_get_info": (pointer, POINTER(BufferInfo)),
    "buffer_to_dlpack": _export,
    "buffer_to_legacy_dlpack": _export,
    "buffer_from_dlpack": (pointer, c_char_p, pointer, _out),
    "buffer_from_legacy_dlpack": (pointer, c_char_p, pointer, _out),
}


def _load() -> ctypes.CDLL:
    # A second instance would have pools and limits of its own.
    try:
        return ctypes.CDLL(_layout.SONAME, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(_layout.LIBRARY))


def _path_of(loaded: ctypes.CDLL) -> Path:
    info = (c_char_p * 4)()  # Dl_info, whose first member is the file's name
    ctypes.CDLL(None).dladdr(loaded.devpool_version, info)
    return Path(os.fsdecode(info[0] or b"")).absolute()


if not _layout.GLUE.exists():
    raise ImportError(
        f"{_layout.GLUE} is missing. Install devpool with pip; or, in a checkout, run "
        "scripts/build, and set BUILD_DIR if the build directory is not build/."
    )

library = _load()
library_path = _path_of(library)
include_dir = _layout.INCLUDE

for _name, _arguments in _FUNCTIONS.items():
    if not hasattr(library, f"devpool_{_name}"):
        raise ImportError(f"this process has loaded {library_path}, which is too old")
    getattr(library, f"devpool_{_name}").argtypes = _arguments
library.devpool_version.restype = c_char_p
library.devpool_last_error.restype = c_char_p
library.devpool_queue_device.restype = c_char_p

glue = ctypes.CDLL(str(_layout.GLUE))
glue.dp_python_parse_size.argtypes = (c_char_p, _size_out, POINTER(c_double))
glue.dp_python_parse_size.restype = c_char_p
glue.dp_python_tensor_delete.argtypes = (pointer, c_bool)

# The same module, for the calls that keep the GIL.
capsules = ctypes.PyDLL(str(_layout.GLUE))
capsules.dp_python_capsule.argtypes = (pointer, c_bool)
capsules.dp_python_capsule.restype = ctypes.py_object
capsules.dp_python_capsule_peek.argtypes = (ctypes.py_object, c_bool)
capsules.dp_python_capsule_peek.restype = pointer
capsules.dp_python_capsule_take.argtypes = (ctypes.py_object, c_bool)

glue.dp_python_start(os.fsencode(Path(__file__).parent) + b"/")
library.devpool_set_stack_hook(glue.dp_python_stack)
atexit.register(glue.dp_python_stop)


def check(status: int) -> None:
    """Raises the exception for a status that this thread's last call returned."""
    if status:
        raise error_of(status, library.devpool_last_error().decode(errors="replace"))


def text(value: str, what: str) -> bytes:
    """A string for C, which would cut it short at a null character."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if "\0" in value:
        raise InvalidError(f"{what} has a null character")
    return value.encode(errors="surrogateescape")


def device_name(device: str | None) -> bytes | None:
    return None if device is None else text(device, "a device's name, such as 'gpu:0',")
