"""DLPack's tensors, element types and stream numbers."""

import contextlib
import ctypes
import functools
import importlib
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import UnsupportedError
from ._native import capsules, check, glue, library

VERSION = (1, 0)
CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, SIMULATED = 1, 2, 3, 10, 11, 12
HOST_DEVICES = (CPU, CUDA_HOST, ROCM_HOST)
READ_ONLY, IS_COPIED = 1, 2
NO_SYNC, LEGACY_STREAM = -1, 1

# In the order of devpool_type: each one's kind in NumPy's notation, and its size.
TYPES = {
    **{f"uint{bits}": ("u", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"int{bits}": ("i", bits // 8) for bits in (8, 16, 32, 64)},
    "float16": ("f", 2),
    "bfloat16": ("", 2),
    "float32": ("f", 4),
    "float64": ("f", 8),
    "complex64": ("c", 8),
    "complex128": ("c", 16),
    "bool": ("b", 1),
}
_PYTHON_TYPES = {"int": "int64", "float": "float64", "complex": "complex128", "bool_": "bool"}


def type_name(dtype: object) -> str:
    """The name of a type that is given as text, or as Python, NumPy, CuPy or PyTorch has it."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    name = _PYTHON_TYPES.get(name, name)
    if name not in TYPES and dtype is not None:
        with contextlib.suppress(ImportError, TypeError, ValueError):  # such as "f4" or "double"
            name = str(importlib.import_module("numpy").dtype(dtype))
    if name not in TYPES:
        raise UnsupportedError(f"{dtype!r} is not an element type: use one of {', '.join(TYPES)}")
    return name


def type_string(name: str) -> str:
    """A type as the array interfaces write it."""
    kind, size = TYPES[name]
    if not kind:
        raise UnsupportedError(f"NumPy's array interfaces have no {name}: use DLPack")
    return f"{'|' if size == 1 else '<'}{kind}{size}"


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Versioned(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


def tensor_at(address: int, versioned: bool) -> Tensor:
    return Tensor.from_address(address + (Versioned.tensor.offset if versioned else 0))


class Loan:
    """A tensor that a buffer has lent. It ends with this object, unless it goes into a capsule."""

    def __init__(self, address: int, versioned: bool) -> None:
        self._delete = glue.dp_python_tensor_delete  # modules go before objects at exit
        self._address = address
        self._versioned = versioned
        self.data: int = tensor_at(address, versioned).data or 0

    def set_flags(self, flags: int) -> None:
        if self._versioned:
            Versioned.from_address(self._address).flags = flags

    def capsule(self) -> Any:
        address, self._address = self._address, 0
        return capsules.dp_python_capsule(address, self._versioned)

    def end(self) -> None:
        address, self._address = self._address, 0
        if address:
            self._delete(address, self._versioned)

    __del__ = end


@functools.cache
def device_of(card: str) -> tuple[int, int]:
    kind, _, number = card.partition(":")
    is_amd = kind == "gpu" and "libamdhip64" in Path("/proc/self/maps").read_text(errors="replace")
    return SIMULATED if kind == "sim" else ROCM if is_amd else CUDA, int(number)


@functools.cache
def legacy_queue(card: str) -> c_void_p:
    """The legacy default stream is the only one that is sure to outlive a consumer."""
    queue = c_void_p()
    check(library.devpool_queue_wrap(card.encode(), None, queue))
    return queue


def own_queue(card: str) -> c_void_p:
    queue = c_void_p()
    check(library.devpool_queue_active(card.encode(), queue))
    return queue
