"""CUDA graphs, torch.compile and memory pools."""

import ctypes

import devpool
import pytest
from common import (  # noqa: F401
    MIB,
    STAND_IN,
    cap,
    clean_up,
    compiled,
    cudart,
    empty,
    expect_close,
    filled,
    fresh,
    has_ipc_handle,
    holds,
    needs_card,
    stall,
    torch,
)


def segments(pool):
    return [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] == tuple(pool)]


def overlaps(tensor, pool):
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    return any(
        s["address"] < end and start < s["address"] + s["total_size"] for s in segments(pool)
    )


@pytest.mark.parametrize("mode", ["global", "thread_local", "relaxed"])
def test_a_graph_keeps_its_memory_until_it_is_gone(mode):
    cap(256)
    source, graph = torch.ones(4 * MIB).cuda(), torch.cuda.CUDAGraph()
    base = devpool.stats("gpu:0").live_bytes
    with torch.cuda.graph(graph, capture_error_mode=mode):
        result = source
        for _ in range(20):
            result = result + 1
    assert sum(s["total_size"] for s in segments(graph.pool())) == 32 * MIB
    torch.cuda.empty_cache()
    others = [filled(16, 9) for _ in range(8)]
    assert overlaps(result, graph.pool()) and not any(overlaps(t, graph.pool()) for t in others)
    source.copy_(torch.full((4 * MIB,), 5.0))
    graph.replay()
    expect_close(result.cpu(), torch.full((4 * MIB,), 25.0))
    assert all(holds(tensor, 9) for tensor in others)
    del graph, result, others
    # Running short is enough to get the memory back.
    assert holds(filled(228, 1), 1)
    assert devpool.stats("gpu:0").live_bytes <= base + 4096


def test_running_out_inside_a_capture_leaves_it_whole():
    cap(256)
    source, graph = torch.ones(MIB).cuda(), torch.cuda.CUDAGraph()
    empty(200)
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            empty(512)
        result = source * 3
    graph.replay()
    expect_close(result.cpu(), torch.full((MIB,), 3.0))
    assert overlaps(result, graph.pool())


def test_a_block_used_on_a_joined_stream_is_not_reused_in_the_capture():
    source, graph, side = torch.ones(4 * MIB).cuda(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        first = source + 1
        address = first.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            late = first * 2
        first.record_stream(side)
        del first
        second = source + 100
        assert second.data_ptr() != address
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    expect_close(late.cpu(), torch.full((4 * MIB,), 4.0))
    with torch.cuda.graph(other := torch.cuda.CUDAGraph(), pool=graph.pool()):
        assert (source + 1).data_ptr() == address
    assert other.pool() == graph.pool()


def test_an_earlier_tensor_dropped_in_a_capture_stays_for_the_graph():
    source, graph = torch.ones(4 * MIB).cuda(), torch.cuda.CUDAGraph()
    address = source.data_ptr()
    with torch.cuda.graph(graph):
        result = source * 3
        del source
    others = [filled(16, 0) for _ in range(4)]
    assert address not in [tensor.data_ptr() for tensor in others]
    graph.replay()
    expect_close(result.cpu(), torch.full((4 * MIB,), 3.0))


@needs_card
def test_graphed_training_matches_eager():
    def train(graphed):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 8)]
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        batches = torch.randn(5, 64, 256, device="cuda")
        if graphed:
            model = torch.cuda.make_graphed_callables(model, (batches[0].clone(),))
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
        return loss.detach()

    expect_close(train(True), train(False))


@pytest.mark.parametrize("backend", ["cudagraphs", pytest.param("inductor", marks=needs_card)])
def test_compiled_graphs_branch_from_a_checkpoint(backend):
    from torch._inductor import config, cudagraph_trees

    def branching(x, left):
        kept, dropped = x + 1, x * 5
        torch._dynamo.graph_break()
        y = kept + dropped
        del dropped
        torch._dynamo.graph_break()
        return (y * 2 + kept) if left else (y * y - kept)

    function = compiled(branching, backend)
    with config.patch({"triton.slow_path_cudagraph_asserts": True}), torch.no_grad():
        for step in range(12):
            torch.compiler.cudagraph_mark_step_begin()
            x, left = torch.full((MIB,), float(step)), step < 4 or step > 8
            expect_close(function(x.cuda(), left).cpu(), branching(x, left))
        manager = cudagraph_trees.get_container(0).tree_manager
        assert manager.debug_checkpointing_counter > 0
        assert manager.path_state == cudagraph_trees.ExecutionState.EXECUTION
    torch._dynamo.reset()


@needs_card
def test_reduce_overhead_training_matches_eager():
    def train(wrap):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()).cuda()
        optimizer, run = torch.optim.SGD(model.parameters(), lr=0.1), wrap(model)
        for batch in torch.randn(6, 32, 64, device="cuda"):
            optimizer.zero_grad()
            loss = run(batch.clone()).square().mean()
            loss.backward()
            optimizer.step()
        return loss.detach().clone()

    expect_close(train(lambda model: compiled(model, "inductor")), train(lambda model: model))
    assert any(s["segment_pool_id"] != (0, 0) for s in torch.cuda.memory_snapshot())
    torch._dynamo.reset()


@pytest.mark.parametrize("no_split", [False, True])
def test_a_mem_pool(no_split):
    base, pool = devpool.stats("gpu:0").live_bytes, torch.cuda.MemPool(no_split=no_split)
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        inside = [filled(2, value) for value in range(3)]
        for _ in range(50):
            empty(2).record_stream(side := torch.cuda.Stream())
            side.synchronize()
    assert len(segments(pool.id)) == (4 if no_split else 1)
    assert all(overlaps(t, pool.id) and holds(t, i) for i, t in enumerate(inside))
    assert not overlaps(empty(2), pool.id)
    del inside, pool
    assert devpool.stats("gpu:0").live_bytes == base


@pytest.fixture
def own_allocator():
    """An allocator for a MemPool, and the addresses that it has given out."""
    size_t, pointer, live = ctypes.c_size_t, ctypes.c_void_p, set()

    @ctypes.CFUNCTYPE(pointer, size_t, ctypes.c_int, pointer)
    def allocate(size, device, stream):
        address = pointer()
        cudart.cudaMalloc(ctypes.byref(address), size_t(size))
        live.add(address.value)
        return address.value

    @ctypes.CFUNCTYPE(None, pointer, size_t, ctypes.c_int, pointer)
    def free(address, size, device, stream):
        cudart.cudaFree(pointer(address))
        live.remove(address)

    addresses = [ctypes.cast(function, pointer).value for function in (allocate, free)]
    yield torch._C._cuda_customAllocator(*addresses), live
    clean_up()  # while the callbacks exist


def test_a_mem_pools_own_allocator_counts_against_the_limit(own_allocator):
    source, live = own_allocator
    pool = torch.cuda.MemPool(source)
    cap(100)
    with torch.cuda.use_mem_pool(pool):
        tensor = filled(64, 4)
        with pytest.raises(torch.OutOfMemoryError):
            empty(64)
    assert live == {tensor.data_ptr()} and holds(tensor, 4)
    del tensor, pool
    assert not live and devpool.get_limit("gpu:0").charged_bytes == 0


@pytest.mark.parametrize("own", [False, True])
def test_a_mem_pool_gives_up_the_segments_that_it_has_outgrown(own, own_allocator):
    pool = torch.cuda.MemPool(own_allocator[0] if own else None)
    cap(1024)
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(60) for _ in range(10)]
        for value in range(10):
            tensors[value] = empty(64)
            tensors[value][:MIB].copy_(torch.full((MIB,), value, dtype=torch.uint8))
    assert all(overlaps(t, pool.id) and holds(t[:MIB], i) for i, t in enumerate(tensors))


def test_a_mem_pool_keeps_a_segment_that_a_graph_reads():
    cap(200)
    pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        source = filled(64, 2)
    with torch.cuda.graph(graph):
        result = source[:MIB] * 3
    del source
    with pytest.raises(torch.OutOfMemoryError):
        empty(180)
    graph.replay()
    expect_close(result.cpu(), torch.full((MIB,), 6, dtype=torch.uint8))


@pytest.mark.parametrize("used_before", [False, True])
def test_graph_memory_has_legacy_ipc_handles(used_before):
    pool, graph, stream = torch.cuda.MemPool(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    if used_before:
        with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
            earlier = [empty(0.5), empty(3)]
            empty(30)
        assert not any(map(has_ipc_handle, earlier))
    with torch.cuda.graph(graph, pool.id, stream):
        made = [empty(mib).fill_(1) for mib in (0.5, 3, 30)]
    assert all(map(has_ipc_handle, made))
    assert len(segments(pool.id)) == (5 if used_before else 3)


def test_a_tensor_of_an_external_stream_is_dropped_in_a_capture():
    handle, graph = ctypes.c_void_p(), torch.cuda.CUDAGraph()
    assert cudart.cudaStreamCreate(ctypes.byref(handle)) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        source = filled(16, 2)
    assert cudart.cudaStreamDestroy(handle) == 0
    with torch.cuda.graph(graph):
        result = source * 3
        del source
    torch.cuda.empty_cache()
    assert devpool.stats("gpu:0").pending_bytes >= 16 * MIB
    graph.replay()
    expect_close(result.cpu(), torch.full((16 * MIB,), 6, dtype=torch.uint8))
