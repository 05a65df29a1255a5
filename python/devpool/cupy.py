"""CuPy's device and pinned memory, from devpool's default pools."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from typing import Any

import cupy

from . import _blocks, _errors, _sleep
from ._limits import get_limit, set_limit
from ._native import NO_STREAM, check, library
from ._pools import card_names, stats, total_bytes
from ._sizes import to_bytes

__all__ = ["allocate", "allocate_pinned", "install", "record_stream"]

_PER_THREAD_STREAM = 2
_CUDA_ERROR_MEMORY_ALLOCATION = 2

# Each block's stream, by the id of its memory object. Were the object to hold it, the garbage
# collector could destroy the stream before the block is freed on it.
_streams: dict[int, Any] = {}
_thread = threading.local()
# What withdraws the announcement of each open capture.
_captures: dict[object, Any] = {}
# The cards with a capture since the last sleep, and the FFT plans that such a graph may use.
_captured_on: set[int] = set()
_plans_of_graphs: list[Any] = []


class OutOfMemoryError(_errors.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's exception, with devpool's account of what is held."""

    def __init__(self, message: str, size: int = 0, held: int = 0, limit: int = 0) -> None:
        cupy.cuda.memory.OutOfMemoryError.__init__(self, size, held, limit)
        self.args = (message,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (*self.args, self._size, self._total, self._limit)


class PinnedOutOfMemoryError(cupy.cuda.runtime.CUDARuntimeError):  # type: ignore[misc]
    """The exception on which CuPy falls back to a copy from ordinary memory."""

    def __init__(self, message: str) -> None:
        RuntimeError.__init__(self, message)
        self.status = _CUDA_ERROR_MEMORY_ALLOCATION

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


def _this_thread() -> object:
    """Unlike a thread's number, this is never another thread's."""
    return _thread.__dict__.setdefault("token", object())


def _capture_key(stream: Any) -> object:
    """Several objects can wrap one stream, and one handle is every thread's default stream."""
    return _this_thread() if stream.ptr == _PER_THREAD_STREAM else stream.ptr


@functools.cache
def _announce_captures() -> None:
    """A trim records an event over the whole card, which ruins a capture that devpool has not seen.

    Another thread or process can ask for one at any time. CuPy has no hook for captures.
    """
    streams = cupy.cuda.Stream.__base__  # of ExternalStream too
    begin, end = streams.begin_capture, streams.end_capture

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> None:
        check(library.devpool_capture_begin())
        withdraw = weakref.finalize(stream, library.devpool_capture_end)
        withdraw.atexit = False
        try:
            begin(stream, *args, **kwargs)
        except BaseException:
            withdraw()
            raise
        _withdraw(stream)  # an earlier capture that was ended past CuPy's stream
        _captures[_capture_key(stream)] = withdraw
        _captured_on.add(cupy.cuda.runtime.getDevice())

    @functools.wraps(end)
    def end_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(stream, *args, **kwargs)
        finally:  # a ruined capture ends with an exception
            _withdraw(stream)

    streams.begin_capture, streams.end_capture = begin_capture, end_capture


def _withdraw(stream: Any) -> None:
    if withdraw := _captures.pop(_capture_key(stream), None):
        withdraw()


def _drop_fft_plans(number: int) -> None:
    """A cached plan has a work area, which may lie in a region, and serves all later transforms."""
    if any(withdraw.alive for withdraw in list(_captures.values())):  # the sleep will be refused
        return
    with cupy.cuda.Device(number):
        cache = cupy.fft.config.get_plan_cache()
        for key, node in list(cache):  # clear() would run the garbage collector
            if number in _captured_on:
                _plans_of_graphs.append(node.plan)
            del cache[key]
    _captured_on.discard(number)


@functools.cache
def _pool_of_card(number: int) -> _blocks.Pool:
    _announce_captures()
    _sleep.before_sleep.append(functools.partial(_drop_fft_plans, number))
    pool = _blocks.connected_pool(number)
    pool.confine()
    return pool


class _Memory(cupy.cuda.BaseMemory):  # type: ignore[misc]
    identity = "devpool"

    def __init__(self, size: int) -> None:
        self.device_id = cupy.cuda.runtime.getDevice()
        self.pool = _pool_of_card(self.device_id)
        self.resets = self.pool.resets
        stream = cupy.cuda.get_current_stream(self.device_id)
        self.thread = _this_thread() if stream.ptr == _PER_THREAD_STREAM else None
        self.ptr = self.pool.allocate(size, stream.ptr)
        self.size = size
        if self.ptr:
            _streams[id(self)] = stream

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not self.ptr or is_finalizing():
            return
        stream = _streams.pop(id(self))
        if self.resets != self.pool.resets:
            return
        self.pool.free(self.ptr, stream.ptr if self._may_use(stream) else _blocks.OWNER)

    def _may_use(self, stream: Any) -> bool:
        """Whether the stream's handle still means that stream. It is worth using, since only it
        tells that the free is part of a capture."""
        if self.thread:
            return self.thread is _this_thread()
        if isinstance(stream, cupy.cuda.ExternalStream):  # its owner may have destroyed it
            return bool(stream.ptr == cupy.cuda.get_current_stream(self.device_id).ptr)
        return True


class _PinnedMemory:
    ptr = 0

    def __init__(self, size: int) -> None:
        self.pool = _blocks.pool("pinned")
        self.resets = self.pool.resets
        self.size = size
        self.ptr = self.pool.allocate(size)

    def __int__(self) -> int:
        return self.ptr

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        # CuPy keeps the memory of its own transfers alive until they have run.
        if self.ptr and not is_finalizing() and self.resets == self.pool.resets:
            try:
                stream = cupy.cuda.get_current_stream().ptr
            except cupy.cuda.runtime.CUDARuntimeError:  # as in a forked child
                stream = NO_STREAM
            self.pool.free(self.ptr, stream)


def allocate(size: int) -> Any:
    """An allocator for cupy.cuda.set_allocator or using_allocator, on the current stream."""
    try:
        return cupy.cuda.MemoryPointer(_Memory(to_bytes(size)), 0)
    except _errors.OutOfMemoryError as error:
        held = stats(card_names()[cupy.cuda.runtime.getDevice()])
        raise OutOfMemoryError(str(error), size, held.reserved_bytes, held.limit_bytes) from None


def allocate_pinned(size: int) -> Any:
    """An allocator for cupy.cuda.set_pinned_memory_allocator."""
    try:
        return cupy.cuda.PinnedMemoryPointer(_PinnedMemory(to_bytes(size)), 0)
    except _errors.OutOfMemoryError as error:
        raise PinnedOutOfMemoryError(str(error)) from None


def record_stream(array: Any, stream: Any) -> None:
    """Keeps an array's memory from reuse until the work on a further stream has run."""
    memory = array.data.mem
    if not isinstance(memory, _Memory):
        raise _errors.InvalidError("the array's memory was not allocated by devpool.cupy")
    memory.pool.use(memory.ptr, stream.ptr)


def _honour_cupy_limit() -> None:
    value = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "")
    for card in card_names():
        try:
            wanted = to_bytes(value, functools.partial(total_bytes, card))
        except _errors.InvalidError as error:
            raise _errors.ConfigError(f"CUPY_GPU_MEMORY_LIMIT: {error}") from None
        if wanted and not 0 < get_limit(card).limit_bytes <= wanted:
            set_limit(wanted, card)


def install() -> None:
    """Makes CuPy allocate from devpool. Arrays that exist already keep their memory.

    CUPY_GPU_MEMORY_LIMIT becomes the process's limit on each card, unless that is lower.
    """
    _honour_cupy_limit()
    _announce_captures()
    cupy.cuda.set_allocator(allocate)
    cupy.cuda.set_pinned_memory_allocator(allocate_pinned)
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    # CuPy reads the variable again here, and knows no units.
    with contextlib.suppress(ValueError):
        cupy.get_default_memory_pool().free_all_blocks()
