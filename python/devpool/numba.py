"""Numba's device memory, from devpool's default pools.

Call install(), or set NUMBA_CUDA_MEMORY_MANAGER=devpool.numba.
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from . import _blocks, _errors
from ._native import check, library
from ._sizes import to_bytes

__all__ = ["MemoryManager", "install"]

_CUDA_ERROR_OUT_OF_MEMORY = 2
_CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704
_SHARE_HANDLE_BYTES = 256


class OutOfMemoryError(_errors.OutOfMemoryError, driver.CudaAPIError):  # type: ignore[misc]
    """Numba's exception, with devpool's account of what is held."""

    def __init__(self, message: str) -> None:
        driver.CudaAPIError.__init__(self, _CUDA_ERROR_OUT_OF_MEMORY, message)
        self.args = (message,)


class _SharedBlock(cuda.IpcHandle):  # type: ignore[misc]
    """Stands in for CUDA's IPC handles, which refuse mapped pages."""

    _address: ctypes.c_void_p | None = None

    def open(self, context: Any) -> Any:
        if self._address:
            raise ValueError("IpcHandle is already opened")
        if not self.can_access_peer(context):
            raise _errors.UnsupportedError(
                f"GPU {context.device.id} cannot be a peer of the one that holds this array: open "
                "the handle on that one"
            )
        if self.source_info != context.device.get_device_identity():
            # As CUDA does when it opens a handle on another card.
            owner = _blocks.card_pool(driver.Device.from_identity(self.source_info).id)
            owner.grant(_blocks.card_pool(context.device.id), enable=True)
        address = ctypes.c_void_p()
        check(library.devpool_share_import(self.handle, address, None))
        self._address = address
        return cuda.MemoryPointer(weakref.proxy(context), address, self.size)

    open_direct = open_staged = open

    def close(self) -> None:
        if not self._address:
            raise ValueError("IpcHandle not opened")
        check(library.devpool_share_close(self._address))
        self._address = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SharedBlock, (None, self.handle, self.size, self.source_info)


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """The plug-in. Numba names no streams, so a free waits for the card, as cudaFree does."""

    interface_version = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._finalizers: dict[object, Any] = {}
        self._deferred: list[object] = []

    def initialize(self) -> None:
        _watch_device_resets()
        _watch_peer_access()
        _blocks.connected_pool(self.context.device.id)

    def memalloc(self, size: int) -> Any:
        pool = _blocks.card_pool(self.context.device.id)
        try:
            # Numba cannot hold a null pointer.
            address = pool.allocate(to_bytes(size) or 1)
        except _errors.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from None
        key = object()
        self._finalizers[key] = functools.partial(_free, pool, pool.resets, address)
        return cuda.MemoryPointer(
            weakref.proxy(self.context),
            ctypes.c_void_p(address),
            size,
            finalizer=functools.partial(self._finalize, key),
        )

    def _finalize(self, key: object) -> None:
        if self.deallocations.is_disabled:
            self._deferred.append(key)
        elif free := self._finalizers.pop(key, None):
            free()

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        try:
            with super().defer_cleanup():
                yield
        finally:
            keys, self._deferred = self._deferred, []
            for key in keys:
                self._finalize(key)

    def reset(self) -> None:
        """Frees Numba's blocks. Those of the pool's other users stay."""
        super().reset()
        finalizers, self._finalizers = self._finalizers, {}
        for free in finalizers.values():
            free()

    def get_memory_info(self) -> Any:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        check(library.devpool_mem_get_info(free, total))
        return cuda.MemoryInfo(free=free.value, total=total.value)

    def get_ipc_handle(self, memory: Any) -> Any:
        pool = _blocks.card_pool(self.context.device.id)
        handle = ctypes.create_string_buffer(_SHARE_HANDLE_BYTES)
        status = library.devpool_share_export(pool.handle, memory.device_pointer_value, handle)
        if status == _errors.BadPointerError.status:
            return super().get_ipc_handle(memory)
        check(status)
        return _SharedBlock(
            memory, handle.raw, memory.size, self.context.device.get_device_identity()
        )


def _free(pool: _blocks.Pool, resets: int, address: int) -> None:
    if pool.resets == resets:
        pool.free(address)


@functools.cache
def _watch_device_resets() -> None:
    """cuda.close() destroys the pool's streams and events, and the plug-in is not told.

    Its reset() cannot stand in: that also runs for a context's reset, which destroys nothing.
    """
    original = driver.Device.reset

    @functools.wraps(original)
    def reset(device: Any) -> None:
        context = device.primary_context
        if context is not None and isinstance(context.memory_manager, MemoryManager):
            context.push()
            try:
                _blocks.reset_card(device.id)
            finally:
                context.pop()
        original(device)

    driver.Device.reset = reset


@functools.cache
def _watch_peer_access() -> None:
    """Connecting two cards' pools enables peer access, before the program gets to do so."""
    original = driver.Context.enable_peer_access

    @functools.wraps(original)
    def enable_peer_access(*args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except driver.CudaAPIError as error:
            if error.code != _CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED:
                raise

    driver.Context.enable_peer_access = enable_peer_access


def install() -> None:
    """Makes Numba allocate from devpool. Call it before Numba first uses a GPU."""
    for device in driver.driver.devices.values():
        context = device.primary_context
        if context is not None and not isinstance(context.memory_manager, MemoryManager):
            raise _errors.BusyError(
                f"Numba is already using GPU {device.id} with another memory manager: call "
                "devpool.numba.install() earlier, or set NUMBA_CUDA_MEMORY_MANAGER=devpool.numba"
            )
    cuda.set_memory_manager(MemoryManager)


_numba_memory_manager = MemoryManager
