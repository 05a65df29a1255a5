"""Blocks of the default pools, for the adapters."""

import functools
import gc
from ctypes import c_void_p

from ._dlpack import legacy_queue
from ._errors import NoDeviceError, OutOfMemoryError
from ._native import NO_STREAM, SIZE_MAX, check, library
from ._pools import card_names, pool_of

# What cudaMalloc gives in practice. Textures need it, and so does PyTorch's fast path.
UNIT = 512
_FORKED = 9


class Pool:
    def __init__(self, device: str) -> None:
        self.device = device
        self.handle = pool_of(device)
        # After a reset, an old block's address may be that of a new one.
        self.resets = 0
        # Blocks are freed at exit too, when this module's names may be gone.
        self._free, self._check, self._forked = library.devpool_pool_free, check, _FORKED

    def allocate(self, size: int, stream: int = NO_STREAM) -> int:
        rounded, address = min(-(-size // UNIT) * UNIT, SIZE_MAX), c_void_p()
        status = library.devpool_pool_alloc(self.handle, rounded, stream, address)
        if status == OutOfMemoryError.status:
            gc.collect()  # arrays in reference cycles may hold enough
            status = library.devpool_pool_alloc(self.handle, rounded, stream, address)
        check(status)
        if (address.value or 0) % UNIT:
            self.free(address.value or 0, stream)
            check(library.devpool_pool_alloc_aligned(self.handle, rounded, UNIT, stream, address))
        return address.value or 0

    def free(self, address: int, stream: int = NO_STREAM) -> None:
        status = self._free(self.handle, address, stream)
        if status and status != self._forked:  # a forked child's copy of an array owns nothing
            self._check(status)

    def use(self, address: int, stream: int) -> None:
        check(library.devpool_pool_use(self.handle, address, stream))


_pools: dict[str, Pool] = {}


def pool(device: str) -> Pool:
    return _pools.get(device) or _pools.setdefault(device, Pool(device))


@functools.cache
def card_pool(number: int) -> Pool:
    if not 0 <= number < len(card_names()):
        raise NoDeviceError(f"there is no GPU {number}: the process sees {len(card_names())}")
    return pool(card_names()[number])


def reset_card(number: int) -> None:
    """Drops every block of a card, which must be current, before its context is reset."""
    check(library.devpool_device_reset())
    legacy_queue.cache_clear()
    for device in (card_names()[number], "pinned"):
        if device in _pools:
            _pools[device].resets += 1
