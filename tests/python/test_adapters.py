"""The adapters on simulated cards. Each framework that is installed is used as far as it runs
without a GPU. Without CuPy, a stand-in has the few classes that the adapter needs."""

import functools
import gc
import pickle
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import devpool
import pytest
from devpool import _blocks
from processes import MIB

pytestmark = pytest.mark.usefixtures("clean")


@functools.cache
def cupy_stand_in():
    class OutOfMemoryError(MemoryError):
        def __init__(self, size, total, limit=0):
            self._size, self._total, self._limit = size, total, limit

    def pointer(memory, offset):
        return SimpleNamespace(mem=memory, ptr=memory.ptr + offset)

    cupy = SimpleNamespace(cuda=mock.Mock(), get_default_pinned_memory_pool=mock.Mock())
    cupy.cuda.memory.OutOfMemoryError = OutOfMemoryError
    cupy.cuda.runtime.CUDARuntimeError = type("CUDARuntimeError", (RuntimeError,), {})
    cupy.cuda.BaseMemory = type("BaseMemory", (), {"ptr": 0})
    cupy.cuda.ExternalStream = type("ExternalStream", (), {})
    cupy.cuda.MemoryPointer = cupy.cuda.PinnedMemoryPointer = pointer
    cuda = cupy.cuda
    cuda.get_current_stream = cuda.runtime.getDevice = None
    cuda.set_allocator = lambda call: setattr(cuda, "alloc", call)
    cuda.set_pinned_memory_allocator = lambda call: setattr(cuda, "alloc_pinned_memory", call)
    return cupy


@pytest.fixture
def cupy(monkeypatch):
    """`cupy.now` holds the current device and stream."""
    try:
        import cupy
    except ImportError:
        cupy = cupy_stand_in()
        monkeypatch.setitem(sys.modules, "cupy", cupy)
    now = SimpleNamespace(device=0, stream=SimpleNamespace(ptr=0))
    monkeypatch.setattr(cupy, "now", now, raising=False)
    monkeypatch.setattr(cupy, "get_default_memory_pool", mock.Mock(), raising=False)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: now.device)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda device=-1: now.stream)
    devpool.cupy.install()
    yield cupy
    gc.collect()


def test_cupy_reuses_on_the_current_stream_without_waiting(cupy, new_stream, watch):
    other = cupy.cuda.alloc(512)
    waited = watch(other.ptr)
    cupy.now.stream = stream = new_stream()
    block = cupy.cuda.alloc(MIB + 1)
    address = block.ptr
    assert (block.mem.size, address % 512) == (MIB + 1, 0)
    assert devpool.stats().live_bytes == MIB + 1024
    stream.fill(address, 1, MIB)
    del block
    assert cupy.cuda.alloc(MIB + 1).ptr == address
    assert cupy.cuda.alloc(0).ptr == 0
    assert not waited()
    _blocks.card_pool(0).free(_blocks.card_pool(0).allocate(1))
    assert waited()


def test_cupy_frees_after_every_stream_that_may_use_the_block(cupy, new_stream):
    devpool.set_limit("2M")
    first, second, third, last = (new_stream() for _ in range(4))
    cupy.now.stream = first
    block = cupy.cuda.alloc(2 * MIB)
    for offset, stream in enumerate((first, second, third)):
        stream.fill(block.ptr + 512 * offset, 1, 512)
    devpool.cupy.record_stream(SimpleNamespace(data=block), third)
    cupy.now.stream = second
    del block
    cupy.now.stream = last
    block = cupy.cuda.alloc(2 * MIB)
    last.fill(block.ptr, 2, 2 * MIB)
    assert devpool.stats().live_blocks == 1


def test_cupy_keeps_a_blocks_stream_alive_in_a_cycle(cupy, new_stream):
    cupy.now.stream = stream = new_stream()
    cycle = [stream, cupy.cuda.alloc(MIB)]
    cycle.append(cycle)
    stream.fill(cycle[1].ptr, 1, MIB)
    cupy.now.stream = SimpleNamespace(ptr=0)
    del cycle, stream
    gc.collect()
    assert devpool.stats().live_blocks == 0


def test_cupy_does_not_touch_an_external_stream_later(cupy, new_stream):
    owner = new_stream()
    cupy.now.stream = cupy.cuda.ExternalStream.__new__(cupy.cuda.ExternalStream)
    cupy.now.stream.ptr = owner.ptr
    block = cupy.cuda.alloc(MIB)
    owner.fill(block.ptr, 1, MIB)
    cupy.now.stream = SimpleNamespace(ptr=0)
    owner.destroy()
    del block
    assert devpool.stats().live_blocks == 0


def test_cupy_waits_for_another_threads_default_stream(cupy, watch):
    cupy.now.stream, blocks = SimpleNamespace(ptr=2), []
    thread = threading.Thread(target=lambda: blocks.append(cupy.cuda.alloc(MIB)))
    thread.start()
    thread.join()
    waited = watch(blocks[0].ptr)
    blocks.clear()
    assert waited()


def test_cupy_aligns_in_a_pool_that_others_use_and_follows_the_device(cupy):
    odd = devpool.Buffer(256, "uint8", "sim:1").__dlpack__()
    cupy.now.device = 1
    block = cupy.cuda.alloc(512)
    assert (block.ptr % 512, block.mem.device_id) == (0, 1)
    assert [devpool.stats(card).live_blocks for card in ("sim:0", "sim:1")] == [0, 2]
    del odd


def test_cupy_collects_cycles_and_then_raises_its_own_error(cupy):
    devpool.set_limit("64M")
    cycle = [cupy.cuda.alloc(8 * MIB) for _ in range(8)]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="64 MiB") as caught:
        cupy.cuda.alloc(1)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    cycle.append(cycle)
    del cycle
    assert cupy.cuda.alloc(64 * MIB).ptr


def test_cupy_pinned_memory(cupy):
    devpool.set_limit("4M", "pinned")
    block = cupy.cuda.alloc_pinned_memory(3 * MIB)
    assert (block.mem.size, devpool.stats("pinned").live_bytes) == (3 * MIB, 3 * MIB)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="4 MiB") as caught:
        cupy.cuda.alloc_pinned_memory(3 * MIB)
    assert caught.value.status == 2


@pytest.mark.parametrize(
    ("value", "before", "after"),
    [("50%", 0, 512), ("1048576", 0, 1), ("0", 8, 8), ("16M", 8, 8), ("4 MiB", 8, 4)],
)
def test_cupys_limit_is_honoured(cupy, monkeypatch, value, before, after):
    devpool.set_limit(before * MIB)
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", value)
    devpool.cupy.install()
    assert devpool.get_limit().limit_bytes == after * MIB
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "lots")
    with pytest.raises(devpool.ConfigError, match="CUPY_GPU_MEMORY_LIMIT"):
        devpool.cupy.install()


@pytest.fixture
def numba_context():
    driver = pytest.importorskip("numba.cuda.cudadrv.driver")
    devpool.numba.install()
    device = SimpleNamespace(id=0, get_device_identity=dict)
    context = driver.Context(device, None)
    context.prepare_for_use()
    return context


def test_numba_frees_with_the_last_view_and_waits_for_the_card(numba_context, watch):
    devpool.set_limit("16M")
    memory = numba_context.memalloc(8 * MIB)
    assert numba_context.get_memory_info() == (8 * MIB, 16 * MIB)
    waited = watch(memory.device_pointer_value)
    view = memory.view(512)
    del memory
    assert devpool.stats().live_bytes == 8 * MIB
    with numba_context.defer_cleanup():
        with numba_context.defer_cleanup():
            del view
        assert devpool.stats().live_bytes == 8 * MIB
    assert devpool.stats().live_bytes == 0 and waited()
    assert numba_context.memalloc(0).size == 0
    with pytest.raises(sys.modules["numba.cuda.cudadrv.driver"].CudaAPIError, match="16 MiB"):
        numba_context.memalloc(17 * MIB)


def test_numbas_reset_frees_only_its_own_blocks(numba_context):
    pool = _blocks.card_pool(0)
    memory, other = numba_context.memalloc(MIB), pool.allocate(512)
    numba_context.memory_manager.reset()
    assert devpool.stats().live_bytes == 512
    successor = pool.allocate(MIB)
    assert successor == memory.device_pointer_value
    del memory
    pool.free(successor)
    pool.free(other)


def test_blocks_from_before_numba_closes_a_card_are_not_freed_again(cupy, numba_context):
    driver = sys.modules["numba.cuda.cudadrv.driver"]
    manager = numba_context.memory_manager
    old = [numba_context.memalloc(MIB), cupy.cuda.alloc(MIB), cupy.cuda.alloc_pinned_memory(1)]
    context = mock.Mock(memory_manager=manager, reset=manager.reset)
    with mock.patch.object(driver, "driver", mock.Mock()):
        driver.Device.reset(mock.Mock(id=0, primary_context=context))
    assert devpool.stats().reserved_bytes == 0
    new = [numba_context.memalloc(MIB), cupy.cuda.alloc(MIB), cupy.cuda.alloc_pinned_memory(1)]
    old.clear()
    assert devpool.stats().live_blocks + devpool.stats("pinned").live_blocks == len(new)


def test_numbas_ipc_handle_maps_the_block(numba_context):
    memory = numba_context.memalloc(MIB)
    handle = pickle.loads(pickle.dumps(numba_context.get_ipc_handle(memory.view(1024))))
    assert handle.open(numba_context).size == MIB - 1024
    handle.close()


def test_rmm_allocates_in_stream_order(new_stream, watch):
    rmm = pytest.importorskip("rmm")
    from rmm.pylibrmm.stream import Stream

    devpool.set_limit("16M")
    resource, ours = rmm.mr.StatisticsResourceAdaptor(devpool.rmm.memory_resource()), new_stream()
    stream = Stream(SimpleNamespace(__cuda_stream__=lambda: (0, ours.ptr)))
    address, other = resource.allocate(8 * MIB, stream), resource.allocate(8 * MIB)
    assert devpool.stats().live_bytes == resource.allocation_counts.current_bytes == 16 * MIB
    with pytest.raises(MemoryError, match="16 MiB"):
        resource.allocate(1, stream)
    waited = watch(other)
    ours.fill(address, 1, MIB)
    resource.deallocate(address, 8 * MIB, stream)
    assert resource.allocate(8 * MIB, stream) == address and not waited()
    for block in (address, other):
        _blocks.card_pool(0).free(block)
    devpool.rmm.install()
    assert rmm.mr.get_per_device_resource(1) is devpool.rmm.memory_resource(1)


def test_what_one_frees_the_others_can_use(cupy, numba_context):
    pytest.importorskip("rmm")
    devpool.set_limit("64M")
    resource = devpool.rmm.memory_resource()
    for _ in range(2):
        cupy.cuda.alloc(60 * MIB)
        numba_context.memalloc(60 * MIB)
        resource.deallocate(resource.allocate(60 * MIB), 60 * MIB)
    assert 60 * MIB <= devpool.stats().peak_reserved_bytes <= 64 * MIB
