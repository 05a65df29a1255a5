"""The adapters on simulated cards. Each framework that is installed is used as far as it runs
without a GPU. Without CuPy, a stand-in has the few classes that the adapter needs."""

import functools
import gc
import pickle
import sys
import threading
from ctypes import c_size_t, c_void_p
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
    streams = type("_BaseStream", (), {"begin_capture": print, "end_capture": print})
    cupy.cuda.Stream = type("Stream", (streams,), {})
    cupy.cuda.ExternalStream = type("ExternalStream", (streams,), {})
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


@pytest.mark.parametrize("limit", [None, "4M"])
def test_cupy_gives_a_block_to_another_stream_only_after_all_work(cupy, new_stream, limit):
    """One stream still uses the block at its free, and its own stream waits for that only later.
    The simulated card reports a race."""
    devpool.set_limit(limit)
    own, user, last = (new_stream() for _ in range(3))
    cupy.now.stream = own
    block = cupy.cuda.alloc(4 * MIB)
    address = block.ptr
    user.fill(address, 1, MIB)
    del block
    cupy.now.stream = last
    waits = devpool.stats().stream_waits
    block = cupy.cuda.alloc(4 * MIB)
    last.fill(block.ptr, 2, 4 * MIB)
    assert limit or block.ptr != address
    assert devpool.stats().stream_waits == waits


def test_cupy_holds_a_recorded_block_back_from_its_own_stream_too(cupy, new_stream):
    own, user = new_stream(), new_stream()
    cupy.now.stream = own
    block = cupy.cuda.alloc(2 * MIB)
    user.fill(block.ptr, 1, MIB)
    devpool.cupy.record_stream(SimpleNamespace(data=block), user)
    del block
    waits = devpool.stats().stream_waits
    block = cupy.cuda.alloc(2 * MIB)
    own.fill(block.ptr, 2, 2 * MIB)
    assert devpool.stats().stream_waits == waits


@pytest.mark.parametrize("ending", ["ended", "ruined", "refused", "dropped"])
def test_cupys_captures_are_announced_until_they_end(cupy, monkeypatch, watch, ending):
    class Streams:
        ptr = 7

        def begin_capture(self, mode=None):
            if mode:
                raise RuntimeError(mode)

        def end_capture(self):
            if ending == "ruined":
                raise RuntimeError(ending)
            return "graph"

    def a_free_waits_for_the_card():
        address = _blocks.card_pool(0).allocate(1)
        waited = watch(address)
        _blocks.card_pool(0).free(address)
        return waited()

    monkeypatch.setattr(cupy.cuda, "Stream", type("Stream", (Streams,), {}))
    devpool.cupy._announce_captures.__wrapped__()
    stream = cupy.cuda.Stream()
    if ending == "refused":
        with pytest.raises(RuntimeError, match=ending):
            stream.begin_capture(mode=ending)
    else:
        stream.begin_capture()
        assert not a_free_waits_for_the_card()
    if ending == "ended":
        assert cupy.cuda.Stream().end_capture() == "graph"
    elif ending == "ruined":
        with pytest.raises(RuntimeError, match=ending):
            stream.end_capture()
    elif ending == "dropped":
        del stream
    assert a_free_waits_for_the_card()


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


def test_cupy_leaves_a_block_with_another_threads_default_stream(cupy, watch):
    cupy.now.stream, blocks = SimpleNamespace(ptr=2), []
    thread = threading.Thread(target=lambda: blocks.append(cupy.cuda.alloc(MIB)))
    thread.start()
    thread.join()
    address = blocks[0].ptr
    waited = watch(address)
    blocks.clear()
    assert cupy.cuda.alloc(MIB).ptr != address and not waited()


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


class PlanCache(dict):
    """A plan is just its work area."""

    def __iter__(self):
        return ((key, SimpleNamespace(plan=plan)) for key, plan in self.items())


@pytest.fixture
def plans(cupy, monkeypatch):
    cache = PlanCache()
    monkeypatch.setattr(cupy, "fft", mock.Mock(), raising=False)
    monkeypatch.setattr(cupy.cuda, "Device", mock.MagicMock(), raising=False)
    monkeypatch.setattr(devpool.cupy, "_captured_on", set())
    cupy.fft.config.get_plan_cache.return_value = cache
    yield cache
    devpool.cupy._plans_of_graphs.clear()
    devpool.wake()


def test_cupy_drops_its_fft_plans_before_a_region_sleeps(cupy, plans):
    with devpool.region("arrays"):
        kept, plans["fft"] = cupy.cuda.alloc(4 * MIB), cupy.cuda.alloc(8 * MIB)
    asleep = devpool.sleep("arrays")
    assert (asleep.reserved_bytes, asleep.asleep_bytes, len(plans)) == (0, kept.mem.size, 0)
    with devpool.region("arrays"), pytest.raises(devpool.BusyError, match="asleep"):
        cupy.cuda.alloc(1)


def test_cupy_keeps_the_fft_plans_that_a_graph_may_use(cupy, plans, monkeypatch):
    streams = type("Streams", (), {"ptr": 7})
    streams.begin_capture = streams.end_capture = lambda stream: None
    monkeypatch.setattr(cupy.cuda, "Stream", type("Stream", (streams,), {}))
    devpool.cupy._announce_captures.__wrapped__()
    plans["captured"], stream = cupy.cuda.alloc(4 * MIB), cupy.cuda.Stream()
    stream.begin_capture()
    with pytest.raises(devpool.Error, match="capture"):
        devpool.sleep()
    assert len(plans) == 1
    stream.end_capture()
    devpool.sleep()
    devpool.wake()
    plans["later"] = cupy.cuda.alloc(8 * MIB)
    assert devpool.sleep().live_bytes == 4 * MIB and len(plans) == 0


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


@pytest.fixture
def grants(monkeypatch):
    """The (owner, peer) pairs that are granted from now on, as if no card had been used yet."""
    made, grant = set(), _blocks.library.devpool_redirect_grant

    def note(owner, peer, unasked):
        made.add((owner, peer))
        return grant(owner, peer, unasked)

    monkeypatch.setattr(_blocks.library, "devpool_redirect_grant", note)
    monkeypatch.setattr(_blocks, "_cards_in_use", [])
    _blocks.connected_pool.cache_clear()
    return made


def numba_context_on(card):
    driver = pytest.importorskip("numba.cuda.cudadrv.driver")
    devpool.numba.install()
    context = driver.Context(SimpleNamespace(id=card, get_device_identity=lambda: {0: card}), None)
    context.prepare_for_use()
    return context


@pytest.mark.parametrize("second", ["cupy", "numba", "rmm"])
def test_cards_are_connected_once_the_adapters_use_both(cupy, grants, second):
    devpool.cupy._pool_of_card.cache_clear()
    if second == "rmm":
        pytest.importorskip("rmm")
        devpool.rmm.install()
    cupy.cuda.alloc(MIB)
    assert not grants
    if second == "cupy":
        cupy.now.device = 1
        cupy.cuda.alloc(MIB)
    elif second == "numba":
        numba_context_on(1)
    else:
        resource = devpool.rmm.memory_resource(1)
        resource.deallocate(resource.allocate(MIB), MIB)
    assert grants == {(0, 1), (1, 0)}


def test_cards_that_cannot_be_peers_get_a_warning(monkeypatch):
    refusal = devpool.UnsupportedError.status
    monkeypatch.setattr(_blocks.library, "devpool_redirect_grant", lambda *_: refusal)
    with pytest.warns(RuntimeWarning, match="sim:1 cannot be a peer of sim:0.*BACKING=segments"):
        _blocks.card_pool(0).grant(_blocks.card_pool(1))


def test_a_free_with_no_stream_waits_for_the_peer(new_stream):
    """The simulated card reports memory that is unmapped under a queued copy."""
    peer, owner, on_peer = _blocks.connected_pool(0), _blocks.connected_pool(1), new_stream()
    to, source = peer.allocate(MIB), owner.allocate(MIB)
    copy = (c_void_p(to), b"sim:0", c_void_p(source), b"sim:1", c_size_t(MIB), on_peer.queue)
    on_peer.check(on_peer.library.devpool_copy_peer(*copy))
    owner.free(source)
    devpool.trim("sim:1")
    assert devpool.stats("sim:1").reserved_bytes == 0
    peer.free(to)


def test_numba_may_still_enable_peer_access(monkeypatch):
    context = numba_context_on(1)
    driver = sys.modules["numba.cuda.cudadrv.driver"]
    errors = [driver.CudaAPIError(704, "already enabled"), driver.CudaAPIError(217, "unsupported")]
    monkeypatch.setattr(
        driver, "driver", mock.Mock(**{"cuCtxEnablePeerAccess.side_effect": errors})
    )
    context.enable_peer_access(0)
    with pytest.raises(driver.CudaAPIError, match="unsupported"):
        context.enable_peer_access(0)


def test_numbas_ipc_handle_opens_on_a_peer_or_says_why_not(grants, monkeypatch):
    owner, other = numba_context_on(0), numba_context_on(1)
    driver = sys.modules["numba.cuda.cudadrv.driver"]
    monkeypatch.setattr(driver.Device, "from_identity", lambda identity: owner.device)
    memory = owner.memalloc(MIB)
    handle = owner.get_ipc_handle(memory)
    other.can_access_peer = lambda card: False
    with pytest.raises(devpool.UnsupportedError, match="GPU 1 cannot be a peer"):
        handle.open(other)
    other.can_access_peer = lambda card: True
    grants.clear()
    assert handle.open(other).size == MIB and grants == {(0, 1)}
    handle.close()


@pytest.mark.parametrize("how", ["recorded", "external", "new streams"])
def test_a_cupy_loop_does_not_grow_the_pool(cupy, new_stream, how):
    own, user = new_stream(), new_stream()
    for _ in range(100):
        if how == "new streams":
            own = new_stream()
        cupy.now.stream = own
        if how == "external":
            cupy.now.stream = cupy.cuda.ExternalStream.__new__(cupy.cuda.ExternalStream)
            cupy.now.stream.ptr = own.ptr
        block = cupy.cuda.alloc(8 * MIB)
        if how == "recorded":
            user.fill(block.ptr, 1, MIB)
            devpool.cupy.record_stream(SimpleNamespace(data=block), user)
        cupy.now.stream = SimpleNamespace(ptr=0)
        del block
        user.check(user.library.devpool_queue_wait(user.queue))
    assert devpool.stats().peak_reserved_bytes <= 64 * MIB
