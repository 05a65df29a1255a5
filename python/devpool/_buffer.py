"""Dual buffers."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from ctypes import c_void_p
from dataclasses import dataclass
from typing import Any, NoReturn, SupportsIndex

from . import _dlpack, _native
from ._errors import BusyError, InvalidError, UnsupportedError
from ._native import capsules, check, device_name, library
from ._side import DEVICE, HOST, Side

_PLAIN_HOST, _NO_SPILL = 1, 2
_MOST_DIMENSIONS = 64


@dataclass(frozen=True)
class BufferStats:
    """The stale bytes are those of this buffer or slice; the rest count the whole buffer."""

    host_allocated: bool
    device_allocated: bool
    host_stale_bytes: int
    device_stale_bytes: int
    uploads: int
    uploaded_bytes: int
    downloads: int
    downloaded_bytes: int
    spills: int


def _shape(shape: SupportsIndex | Iterable[SupportsIndex]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if any(size < 0 for size in sizes):
        raise InvalidError(f"the shape {sizes} has a negative size")
    if len(sizes) > _MOST_DIMENSIONS or math.prod(size or 1 for size in sizes) >= 2**63:
        raise InvalidError(f"a shape has up to {_MOST_DIMENSIONS} sizes, and under 2^63 elements")
    return sizes


class Buffer:
    """An array with a host and a device side. It starts as zeros, and copies only stale ranges.

    numpy.asarray takes the host side. from_dlpack takes the device side, unless the buffer is on
    "cpu" or "pinned" and so has none. An idle buffer moves to the host when the card is full.
    """

    _handle: c_void_p | None = None

    def __init__(
        self,
        shape: SupportsIndex | Iterable[SupportsIndex],
        dtype: object = "float32",
        device: str | None = None,
        *,
        pinned: bool = True,
        spillable: bool = True,
    ) -> None:
        sizes, handle = _shape(shape), c_void_p()
        number = list(_dlpack.TYPES).index(_dlpack.type_name(dtype))
        flags = (0 if pinned else _PLAIN_HOST) | (0 if spillable else _NO_SPILL)
        options = _native.BufferOptions(flags=flags)
        name = device_name(device)
        check(library.devpool_buffer_create(name, number, math.prod(sizes), options, handle))
        self._own(handle, sizes, True)

    def _own(self, handle: c_void_p, shape: tuple[int, ...], writable: bool) -> Buffer:
        self._destroy = library.devpool_buffer_destroy  # modules go before objects at exit
        self._handle = handle
        self._shape = shape
        self._writable = writable
        info = self._info()
        self._device: str = info.device.decode()
        self._dtype: str = list(_dlpack.TYPES)[info.type]
        return self

    def __del__(self) -> None:
        handle, self._handle = self._handle, None
        if handle:
            self._destroy(handle)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Buffer cannot be pickled: pickle numpy.array(buffer)")

    def __repr__(self) -> str:
        return f"Buffer({self._shape}, {self._dtype!r}, {self._device!r})"

    def _info(self) -> _native.BufferInfo:
        info = _native.BufferInfo()
        check(library.devpool_buffer_get_info(self._handle, info))
        return info

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def device(self) -> str:
        return self._device

    @property
    def nbytes(self) -> int:
        return math.prod(self._shape) * _dlpack.TYPES[self._dtype][1]

    def stats(self) -> BufferStats:
        info = self._info()
        return BufferStats(
            host_allocated=info.allocated[HOST],
            device_allocated=info.allocated[DEVICE],
            host_stale_bytes=info.stale_bytes[HOST],
            device_stale_bytes=info.stale_bytes[DEVICE],
            uploads=info.uploads,
            uploaded_bytes=info.uploaded_bytes,
            downloads=info.downloads,
            downloaded_bytes=info.downloaded_bytes,
            spills=info.spills,
        )

    def on_host(self, writable: bool | None = None) -> Side:
        """The host side. Unless it is writable, the device side stays current."""
        return Side(self, HOST, self._writable if writable is None else writable)

    def on_device(self, writable: bool | None = None) -> Side:
        """The device side. Unless it is writable, the host side stays current."""
        if not self._has_card():
            raise UnsupportedError(f"a buffer on {self._device} has no device side")
        return Side(self, DEVICE, self._writable if writable is None else writable)

    def _has_card(self) -> bool:
        return self._device not in ("cpu", "pinned")

    def prefetch(self) -> None:
        """Starts bringing the device side up to date, beside other work."""
        check(library.devpool_buffer_prefetch(self._handle, None))

    def copy(self) -> Buffer:
        handle = c_void_p()
        check(library.devpool_buffer_clone(self._handle, None, handle))
        return Buffer.__new__(Buffer)._own(handle, self._shape, True)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Buffer:
        return self.copy()

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError("a buffer with no dimensions has no length")
        return self._shape[0]

    def __getitem__(self, rows: slice) -> Buffer:
        """Consecutive rows, as a view. Syncing it copies only those."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("a buffer takes only [start:stop]: index numpy.asarray(buffer) instead")
        chosen, row, handle = range(len(self))[rows], math.prod(self._shape[1:]), c_void_p()
        check(
            library.devpool_buffer_view(self._handle, chosen.start * row, len(chosen) * row, handle)
        )
        return Buffer.__new__(Buffer)._own(handle, (len(chosen), *self._shape[1:]), self._writable)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        """The host side: read-only while an array that can write the device side lives."""
        try:
            return self.on_host().__array__(dtype, copy)
        except BusyError:
            return self.on_host(writable=False).__array__(dtype, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (self.on_device() if self._has_card() else self.on_host()).__dlpack_device__()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        wants_host = dl_device is not None and dl_device[0] == _dlpack.CPU
        side = self.on_device() if self._has_card() and not wants_host else self.on_host()
        return side.__dlpack__(
            stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )


def _capsule_of(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=_dlpack.VERSION)
    except TypeError:
        return array.__dlpack__(stream=stream)


def from_dlpack(array: Any, device: str | None = None) -> Buffer:
    """Makes a contiguous array of another library one side of a buffer, without a copy.

    For a host array, `device` is the buffer's, and "cpu" by default.
    """
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"a {type(array).__name__} has no __dlpack__")
    name, stream, queue = device_name(device), None, None
    kind, number = array.__dlpack_device__()
    if kind in (_dlpack.CUDA, _dlpack.ROCM, _dlpack.SIMULATED):
        stream = 0 if kind == _dlpack.ROCM else _dlpack.LEGACY_STREAM
        queue = _dlpack.legacy_queue(f"{'sim' if kind == _dlpack.SIMULATED else 'gpu'}:{number}")
    capsule, handle = _capsule_of(array, stream), c_void_p()
    versioned = bool(capsules.dp_python_capsule_peek(capsule, True))
    address = capsules.dp_python_capsule_peek(capsule, versioned)
    if not address:
        raise TypeError(f"{type(array).__name__}.__dlpack__ gave no unused DLPack capsule")
    take = (
        library.devpool_buffer_from_dlpack
        if versioned
        else library.devpool_buffer_from_legacy_dlpack
    )
    check(take(address, name, queue, handle))
    capsules.dp_python_capsule_take(capsule, versioned)
    tensor = _dlpack.tensor_at(address, versioned)
    read_only = versioned and _dlpack.Versioned.from_address(address).flags & _dlpack.READ_ONLY
    shape = tuple(tensor.shape[i] for i in range(tensor.ndim))
    return Buffer.__new__(Buffer)._own(handle, shape, not read_only)
