"""Lending one side of a buffer to other libraries."""

from __future__ import annotations

import threading
from ctypes import c_int64, c_void_p
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from . import _dlpack
from ._dlpack import LEGACY_STREAM, NO_SYNC, Loan
from ._errors import BusyError, InvalidError
from ._native import SIZE_MAX, check, library

if TYPE_CHECKING:
    from ._buffer import Buffer

HOST, DEVICE = 0, 1
READ, READ_WRITE, ANY_STREAM = 1, 3, 8


def _stream_number(stream: int | None) -> int:
    if stream is not None and (not isinstance(stream, int) or not NO_SYNC <= stream < SIZE_MAX):
        raise InvalidError(f"DLPack's stream is None, -1 or a stream's handle, not {stream!r}")
    return stream or LEGACY_STREAM


class Side:
    """The host or the device side of a buffer, for NumPy and DLPack consumers to take.

    Each taking brings the side up to date, and copies nothing else. An array may write for as long
    as it lives; one taken inside `with side:` may write only until the block ends. Either way its
    memory stays valid.
    """

    def __init__(self, buffer: Buffer, side: int, writable: bool) -> None:
        self._buffer = buffer
        self._side = side
        self._writable = writable
        self._scopes: list[list[Loan]] = []
        self._interface_loan: Loan | None = None
        self._lock = threading.RLock()

    def __enter__(self) -> Side:
        with self._lock:
            self._scopes.append([])
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            loans = self._scopes.pop()
        for loan in loans:
            loan.end()

    def sync(self) -> None:
        """Brings the side up to date and waits for it, for arrays that were taken earlier."""
        queue = _dlpack.own_queue(self._buffer.device) if self._side == DEVICE else None
        check(library.devpool_buffer_sync(self._buffer._handle, self._side, READ, queue))
        if queue:
            check(library.devpool_queue_wait(queue))

    def _export(self, access: int, queue: c_void_p | None, versioned: bool) -> Loan:
        buffer, tensor = self._buffer, c_void_p()
        export = (
            library.devpool_buffer_to_dlpack
            if versioned
            else library.devpool_buffer_to_legacy_dlpack
        )
        count = len(buffer.shape)
        shape = (c_int64 * (count + 1))(*buffer.shape)
        try:
            check(export(buffer._handle, self._side, access, shape, count, queue, tensor))
        except BusyError as error:
            raise BusyError(
                f"{error}. Delete the arrays that can write it, or take them inside "
                "`with buffer.on_host()` or `with buffer.on_device()`."
            ) from None
        return Loan(tensor.value or 0, versioned)

    def _lend(self, stream: int, versioned: bool = True) -> Loan:
        queue, extra = None, 0
        if self._side == DEVICE and stream == LEGACY_STREAM:
            queue = _dlpack.legacy_queue(self._buffer.device)
        elif self._side == DEVICE:
            queue, extra = _dlpack.own_queue(self._buffer.device), ANY_STREAM
        access = READ_WRITE if self._writable else READ
        loan = self._export(access | extra, queue, versioned)
        with self._lock:
            if self._scopes and self._writable:
                # The scope's loan reports the writes, and the consumer's only keeps the memory.
                self._scopes[-1].append(loan)
                loan = self._export(READ | extra, queue, versioned)
                loan.set_flags(0)
        if extra and stream == NO_SYNC:
            check(library.devpool_queue_wait(queue))
        elif extra:
            check(library.devpool_stream_wait_queue(stream, queue))
        return loan

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_dlpack.CPU, 0) if self._side == HOST else _dlpack.device_of(self._buffer.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the data is on {self.__dlpack_device__()}, not on {dl_device}")
        versioned = max_version is not None and max_version[0] >= _dlpack.VERSION[0]
        if not versioned and not self._writable and not copy:
            raise BufferError("the consumer's DLPack is older than 1.0, and has no read-only flag")
        source = Side(self._buffer.copy(), self._side, True) if copy else self
        loan = source._lend(_stream_number(stream), versioned)
        if copy:
            loan.set_flags(_dlpack.IS_COPIED)
        return loan.capsule()

    def _interface(self, loan: Loan) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": self._buffer.shape,
            "typestr": _dlpack.type_string(self._buffer.dtype),
            "strides": None,
            "data": (loan.data, not self._writable),
        }

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        import numpy

        if self._side == DEVICE:
            raise TypeError("NumPy cannot reach the device side: use buffer.on_host()")
        # What is only copied from is not counted as written.
        source = Side(self._buffer, HOST, False) if copy else self
        loan = source._lend(NO_SYNC)
        if loan.data:
            owner = SimpleNamespace(loan=loan, __array_interface__=source._interface(loan))
            array = numpy.asarray(owner)
        else:
            array = numpy.empty(self._buffer.shape, _dlpack.type_string(self._buffer.dtype))
        if copy is False and dtype is not None and numpy.dtype(dtype) != array.dtype:
            raise ValueError(f"{array.dtype} cannot become {numpy.dtype(dtype)} without a copy")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Consumers keep the object that they were given, so this one holds the loan."""
        if self._side == HOST:
            raise AttributeError("the host side has no __cuda_array_interface__")
        self._interface_loan = loan = self._lend(NO_SYNC)
        return self._interface(loan) | {"stream": None}
