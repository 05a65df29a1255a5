"""The package in this process runs on two simulated cards."""

import gc
import os
import sys
from ctypes import addressof, byref, c_size_t, c_ubyte, c_void_p

import pytest
from processes import BUILD, ROOT

sys.path.insert(0, str(ROOT / "python"))
os.environ.update(BUILD_DIR=str(BUILD), DEVPOOL_RUNTIME="sim", DEVPOOL_SIM_MEMORY="1G,2G")


@pytest.fixture
def clean(capfd):
    """Fails a test that leaks a block, or in which the simulated card finds a fault."""
    import devpool

    yield
    gc.collect()
    leaked = 0
    for device in ("cpu", "pinned", "sim:0", "sim:1"):
        devpool.set_limit(None, device)
        devpool.trim(device)
        devpool.reset_peaks(device)
        leaked += devpool.stats(device).live_blocks
    assert leaked == 0
    assert capfd.readouterr().err == ""


class Stream:
    """A stream of sim:0. Its work runs only when something waits for it."""

    def __init__(self):
        from devpool._native import check, library

        self.check, self.library, self.queue = check, library, c_void_p()
        check(library.devpool_queue_create(b"sim:0", 0, byref(self.queue)))
        library.devpool_queue_stream.restype = c_void_p
        self.ptr = library.devpool_queue_stream(self.queue)

    def fill(self, address, byte, size):
        self.check(self.library.devpool_fill(c_void_p(address), byte, c_size_t(size), self.queue))

    def destroy(self):
        queue, self.queue = self.queue, None
        self.check(self.library.devpool_queue_destroy(queue))

    __del__ = destroy


@pytest.fixture
def new_stream():
    return Stream


@pytest.fixture
def watch(clean):
    """watch(address) queues a copy from there on a stream that nothing else knows of. It gives a
    function that tells whether the copy has run, which it has only if the card was waited for."""
    from devpool import _blocks

    pinned, stream = _blocks.pool("pinned"), Stream()
    flag = c_ubyte.from_address(pinned.allocate(1))

    def start(address):
        flag.value = 0
        stream.fill(address, 1, 1)
        copy = stream.library.devpool_copy
        stream.check(copy(byref(flag), c_void_p(address), c_size_t(1), 2, stream.queue))
        return lambda: flag.value == 1

    yield start
    pinned.free(addressof(flag))
