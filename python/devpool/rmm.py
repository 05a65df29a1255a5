"""RMM's device memory, from devpool's default pools."""

import functools
from typing import Any

import rmm

from . import _blocks
from ._native import NO_STREAM
from ._pools import card_names

__all__ = ["install", "memory_resource"]


# RMM's C++ side borrows the callbacks, and may outlive every Python reference to the resource.
@functools.cache
def memory_resource(device: int = 0) -> Any:
    """A stream-ordered resource on a GPU, which may also be the upstream of RMM's adaptors."""
    pool = _blocks.card_pool(device)
    no_stream = NO_STREAM

    def handle_of(stream: Any) -> int:
        # Older releases pass no stream, or one that cannot be asked for its handle.
        return stream.__cuda_stream__()[1] if hasattr(stream, "__cuda_stream__") else no_stream

    def allocate(size: int, stream: Any = None) -> int:
        # install() makes a resource for every card, and the process may use only one.
        return _blocks.connected_pool(device).allocate(size, handle_of(stream))

    def deallocate(address: int, size: int, stream: Any = None) -> None:
        pool.free(address, handle_of(stream))

    return rmm.mr.CallbackMemoryResource(allocate, deallocate)


def install() -> None:
    """Makes devpool RMM's resource on every GPU, until rmm.reinitialize() replaces it."""
    for device in range(len(card_names())):
        rmm.mr.set_per_device_resource(device, memory_resource(device))
