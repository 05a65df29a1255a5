"""Regions, and live memory that leaves the GPU."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from ctypes import c_size_t
from dataclasses import dataclass

from . import _native
from ._native import check, library, text
from ._pools import members, total_bytes
from ._sizes import to_bytes

_DISCARD, _UNCHANGED = 1, 2

# Adapters add what drops their framework's caches, which may have been filled inside a region.
before_sleep: list[Callable[[], None]] = []


@dataclass(frozen=True)
class RegionStats:
    """Where a region's memory is. After a sleep, `reserved_bytes` is what could not leave.

    <devpool/sleep.h> describes the rest.
    """

    live_bytes: int
    reserved_bytes: int
    asleep_bytes: int
    host_bytes: int
    host_copy_bytes: int
    copied_bytes: int


def _name(name: str | None) -> bytes | None:
    return None if name is None else text(name, "a region's name")


@contextlib.contextmanager
def region(name: str | None) -> Iterator[None]:
    """Puts the GPU memory that this thread allocates in the block on pages of the region's own.

    That includes a backward pass of PyTorch's. The innermost region wins, and None is no region.
    """
    push = library.devpool_region_push
    check(library.devpool_region_push_none() if name is None else push(_name(name)))
    torch = sys.modules.get("torch")
    try:
        # Otherwise a thread of the autograd engine's would allocate the gradients.
        with (
            torch.autograd.set_multithreading_enabled(False) if torch else contextlib.nullcontext()
        ):
            yield
    finally:
        check(library.devpool_region_pop())


def region_stats(name: str | None = None) -> RegionStats:
    """The figures of a region, or of all of the GPUs' default pools."""
    figures = _native.RegionStats()
    check(library.devpool_region_get_stats(_name(name), figures))
    return RegionStats(**members(RegionStats, figures))


def _after_leaving(name: str | None) -> RegionStats:
    figures, torch = region_stats(name), sys.modules.get("torch")
    uses_cuda = not figures.live_bytes and torch and torch.cuda.is_initialized()
    if torch and uses_cuda and torch.cuda.get_allocator_backend() != "devpool":
        warnings.warn(
            "no tensor has moved, since PyTorch does not allocate from devpool. Call "
            "devpool.torch.install() before the first use of CUDA.",
            RuntimeWarning,
            stacklevel=3,
        )
    return figures


def sleep(name: str | None = None, discard: bool = False, unchanged: bool = False) -> RegionStats:
    """Moves a region's blocks, or with None all that can move, to the host until `wake`.

    Nothing may touch them meanwhile. With `discard` their contents are dropped. With `unchanged`
    the caller promises that none has been written since it woke, so the last copies are used again.
    """
    region_stats(name)  # a bad name fails before anything is dropped
    for drop_cache in before_sleep:
        drop_cache()
    flags = (_DISCARD if discard else 0) | (_UNCHANGED if unchanged else 0)
    check(library.devpool_sleep(_name(name), flags))
    return _after_leaving(name)


def offload(name: str | None = None) -> RegionStats:
    """Moves a region's blocks, and its later ones, to host memory that the GPU can use."""
    check(library.devpool_offload(_name(name)))
    return _after_leaving(name)


def wake(name: str | None = None) -> RegionStats:
    """Brings back what sleeps, is offloaded or has overflowed."""
    check(library.devpool_wake(_name(name)))
    return region_stats(name)


def overflow(size: int | str | None) -> contextlib.AbstractContextManager[object]:
    """Lets the process's GPU blocks take this much host memory rather than fail; 0 turns that off.

    It takes effect at once. As a `with` statement, it is undone at the end of the block.
    """
    previous = c_size_t()
    count = 0 if size is None else to_bytes(size, functools.partial(total_bytes, "host"))
    check(library.devpool_overflow_set(count, previous))
    undo = contextlib.ExitStack()
    undo.callback(library.devpool_overflow_set, previous.value, None)
    return undo
