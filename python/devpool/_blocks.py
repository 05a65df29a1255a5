"""Blocks of the default pools, for the adapters."""

import functools
import gc
import os
import warnings
from ctypes import byref, c_bool, c_void_p

from ._dlpack import legacy_queue
from ._errors import NoDeviceError, OutOfMemoryError, UnsupportedError
from ._native import NO_STREAM, SIZE_MAX, check, library
from ._pools import card_names, pool_of

# DEVPOOL_STREAM_OWNER: frees a block on the stream it was allocated on, without using the handle.
OWNER = SIZE_MAX - 1
# What cudaMalloc gives in practice, and so what the frameworks count. compute-sanitizer is told
# the size that the pool was asked for.
UNIT = 1 if "NV_SANITIZER_INJECTION_PORT_BASE" in os.environ else 512
_FORKED = 9

library.devpool_redirect_free.argtypes = (c_void_p,)


class Pool:
    def __init__(self, device: str) -> None:
        self.device = device
        self.handle = pool_of(device)
        # After a reset, an old block's address may be that of a new one.
        self.resets = 0
        # Blocks are freed at exit too, when this module's names may be gone.
        self._free, self._check, self._forked = library.devpool_pool_free, check, _FORKED
        self._free_after_peers, self._no_stream = library.devpool_redirect_free, NO_STREAM
        self._has_peers = False

    def allocate(self, size: int, stream: int = NO_STREAM) -> int:
        rounded, address = min(-(-size // UNIT) * UNIT, SIZE_MAX), c_void_p()
        status = library.devpool_pool_alloc(self.handle, rounded, stream, address)
        if status == OutOfMemoryError.status:
            gc.collect()  # arrays in reference cycles may hold enough
            status = library.devpool_pool_alloc(self.handle, rounded, stream, address)
        check(status)
        return address.value or 0

    def free(self, address: int, stream: int = NO_STREAM) -> None:
        if self._has_peers and stream == self._no_stream:
            status = self._free_after_peers(address)
        else:
            status = self._free(self.handle, address, stream)
        if status and status != self._forked:  # a forked child's copy of an array owns nothing
            self._check(status)

    def use(self, address: int, stream: int) -> None:
        check(library.devpool_pool_use(self.handle, address, stream))

    def confine(self) -> None:
        """Keeps each block on its stream from now on, as CuPy's own pool does."""
        check(library.devpool_pool_confine(c_void_p(self.handle)))

    def grant(self, peer: "Pool", enable: bool = False) -> None:
        """Lets another card use the pool. A free with no stream then waits for that one too.

        With `enable`, peer access is enabled in CUDA even if the pool does not need that.
        """
        cards = card_names().index(self.device), card_names().index(peer.device)
        status = library.devpool_redirect_grant(*cards, byref(c_bool()) if enable else None)
        if status != UnsupportedError.status:
            check(status)
            self._has_peers = True
        elif os.environ.get("DEVPOOL_GPU_BACKING", "").strip().lower() != "segments":
            warnings.warn(
                f"{peer.device} cannot be a peer of {self.device}, so a direct copy between their "
                "arrays may fail. Set DEVPOOL_GPU_BACKING=segments if the program makes any.",
                RuntimeWarning,
                stacklevel=1,
            )


_pools: dict[str, Pool] = {}
_cards_in_use: list[Pool] = []


def pool(device: str) -> Pool:
    return _pools.get(device) or _pools.setdefault(device, Pool(device))


@functools.cache
def card_pool(number: int) -> Pool:
    if not 0 <= number < len(card_names()):
        raise NoDeviceError(f"there is no GPU {number}: the process sees {len(card_names())}")
    return pool(card_names()[number])


@functools.cache
def connected_pool(number: int) -> Pool:
    """A card's pool, open to the other cards that the adapters use, and theirs to it.

    The frameworks enable peer access behind our back, and mapped pages do not obey that. Cards that
    are not in use are left out, since a grant would create a context on them.
    """
    new = card_pool(number)
    _cards_in_use.append(new)
    for other in [used for used in _cards_in_use if used is not new]:
        new.grant(other)
        other.grant(new)
    return new


def reset_card(number: int) -> None:
    """Drops every block of a card, which must be current, before its context is reset."""
    check(library.devpool_device_reset())
    legacy_queue.cache_clear()
    for device in (card_names()[number], "pinned"):
        if device in _pools:
            _pools[device].resets += 1
