"""Blocks, statistics, limits and streams under PyTorch."""

import ctypes
import json
import pickle
import threading

import devpool
import pytest
from common import MIB, cap, cudart, empty, filled, fresh, holds, needs_card, stall, torch  # noqa: F401


def test_tensors_are_devpools_blocks():
    before = devpool.stats("gpu:0").live_bytes
    tensor = filled(3, 7)
    assert torch.cuda.get_allocator_backend() == "devpool"
    assert devpool.stats("gpu:0").live_bytes - before == 3 * MIB
    assert holds(tensor, 7)
    assert empty(0).data_ptr() == 0


def test_statistics_follow_the_tensors():
    torch.cuda.reset_accumulated_memory_stats()
    base = torch.cuda.memory_stats()
    small, large = torch.empty(100, dtype=torch.uint8, device="cuda"), empty(64)
    now = torch.cuda.memory_stats()
    assert {key: now[key] - base[key] for key in now if key.startswith(("allocation.", "req"))} == {
        f"{name}.{pool}.{what}": 0 if what == "freed" else value
        for name, values in [
            ("allocation", (2, 1, 1)),
            ("requested_bytes", (64 * MIB + 100, 100, 64 * MIB)),
        ]
        for pool, value in zip(("all", "small_pool", "large_pool"), values, strict=True)
        for what in ("current", "peak", "allocated", "freed")
    }
    allocated = torch.cuda.memory_allocated()
    assert allocated - base["allocated_bytes.all.current"] == 64 * MIB + 512
    assert torch.accelerator.memory_allocated() == allocated
    assert torch.cuda.memory_reserved() == devpool.stats("gpu:0").reserved_bytes >= allocated
    assert "Allocated memory" in torch.cuda.memory_summary()
    del small, large
    assert torch.cuda.max_memory_allocated() == allocated
    assert torch.cuda.memory_reserved() >= allocated
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= base["reserved_bytes.all.current"]
    assert torch.cuda.max_memory_reserved() >= allocated


def test_a_peak_between_two_readings_is_seen():
    base = torch.cuda.memory_reserved()
    empty(256)
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_reserved() >= base + 254 * MIB


def test_running_out_raises_and_the_program_goes_on():
    cap(1024)
    base, failures = torch.cuda.memory_allocated(), torch.cuda.memory_stats()["num_ooms"]
    for mib in (2048, 1 << 30, 1 << 41):
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate"):
            empty(mib)
    assert torch.cuda.memory_stats()["num_ooms"] == failures + 2
    empty(100)
    torch.cuda.reset_peak_memory_stats()
    assert holds(filled(10, 3), 3)
    assert torch.cuda.max_memory_allocated() - base == 10 * MIB


def test_holes_are_put_together_under_a_cap():
    cap(272)
    blocks = [filled(8, i) for i in range(32)][::2]
    large = filled(128, 200)
    assert holds(large, 200) and all(holds(block, 2 * i) for i, block in enumerate(blocks))


def test_the_fraction_cannot_lift_an_outer_limit():
    total = torch.cuda.mem_get_info()[1]
    devpool.set_limit("1G", "gpu:0")
    try:
        for fraction, limit in [(0.9, 1024 * MIB), (0.01, int(0.01 * total)), (1.0, 1024 * MIB)]:
            torch.cuda.set_per_process_memory_fraction(fraction)
            assert torch.cuda.get_per_process_memory_fraction() == fraction
            assert devpool.get_limit("gpu:0").limit_bytes == limit
    finally:
        devpool.set_limit(None, "gpu:0")
    torch.cuda.set_per_process_memory_fraction(0.0)
    with pytest.raises(torch.OutOfMemoryError):
        empty(64)


def test_blocks_stay_aligned_beside_another_librarys():
    library, other = devpool._native.library, ctypes.c_void_p()
    for _ in range(4):
        assert library.devpool_malloc_async(ctypes.byref(other), 256, None) == 0
        assert all(tensor.data_ptr() % 512 == 0 for tensor in [empty(0.01) for _ in range(8)])
        assert library.devpool_free_async(other, None) == 0


def test_raw_blocks():
    base = torch.cuda.memory_allocated()
    address = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    assert torch.cuda.memory_allocated() - base == MIB
    torch.cuda.caching_allocator_delete(address)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == base


def test_what_is_unsupported_says_so():
    with pytest.raises(NotImplementedError, match="DEVPOOL_GPU_POLICY=unpooled"):
        torch.cuda.caching_allocator_enable(False)
    with pytest.raises(NotImplementedError, match="use_on_oom"):
        torch.cuda.MemPool(use_on_oom=True)


@needs_card
@pytest.mark.parametrize("how", ["recorded", "dropped there"])
@pytest.mark.parametrize("then", ["same stream", "third stream", "moved"])
def test_a_block_outlasts_its_use_on_another_stream(how, then):
    empty(1).fill_(1).clone()  # loading a kernel waits for the card
    cap(100)
    source, copy, side = filled(32, 1), empty(32), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
        copy.copy_(source)
        if how == "recorded":
            source.record_stream(side)
        else:
            source = None
    del source
    if how == "dropped there":  # as PyTorch asks, before the block's own stream allocates again
        torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.stream(torch.cuda.Stream() if then == "third stream" else None):
        empty(64 if then == "moved" else 32).fill_(2)
    torch.cuda.synchronize()
    assert holds(copy, 1)


def test_an_external_stream_may_be_gone_before_its_tensors():
    cap(100)
    for value in range(20):
        handle = ctypes.c_void_p()
        assert cudart.cudaStreamCreate(ctypes.byref(handle)) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            tensor = filled(60, value)
        assert cudart.cudaStreamDestroy(handle) == 0
        assert holds(tensor, value)
        del tensor


def test_an_external_stream_may_be_gone_while_it_is_current():
    base, handle = torch.cuda.memory_allocated(), ctypes.c_void_p()
    assert cudart.cudaStreamCreate(ctypes.byref(handle)) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = empty(8)
        assert cudart.cudaStreamDestroy(handle) == 0
        del tensor
    assert torch.cuda.memory_allocated() == base


def test_an_external_stream_reuses_its_memory():
    handle = ctypes.c_void_p()
    assert cudart.cudaStreamCreate(ctypes.byref(handle)) == 0
    base = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        stall()
        for _ in range(100):
            empty(64)
    assert cudart.cudaStreamDestroy(handle) == 0
    assert torch.cuda.max_memory_reserved() - base <= 10 * 64 * MIB


def test_threads_on_their_own_streams():
    cap(256)
    base, wrong = torch.cuda.memory_allocated(), []

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            kept = [filled(1 + (i * 7 + value) % 9, value) for i in range(3)]
            for i in range(60):
                wrong.append(not holds(kept.pop(0), value))
                kept.append(filled(0.25 + (i * 5 + value) % 11, value))

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 240
    assert torch.cuda.memory_allocated() == base


@needs_card
def test_a_threads_first_tensor_gives_it_a_context():
    context = ctypes.c_void_p()

    def work():
        empty(1)
        ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert context.value


def test_history_and_snapshots(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        kept = empty(5)
        empty(7)
        torch.cuda.memory._dump_snapshot(tmp_path / "history.pickle")
    finally:
        torch.cuda.memory._record_memory_history(None)
    snapshot = pickle.loads((tmp_path / "history.pickle").read_bytes())
    events = snapshot["device_traces"][0]
    assert [(event["action"], event["size"] // MIB) for event in events] == [
        ("alloc", 5),
        ("alloc", 7),
        ("free_requested", 7),
        ("free_completed", 7),
    ]
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    [block] = [block for block in blocks if block["address"] == kept.data_ptr()]
    assert "test_history_and_snapshots" in [frame["name"] for frame in block["frames"]]


def test_the_profiler_sees_allocations(tmp_path):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty(5)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    reports = [event["args"] for event in events if event["name"] == "[memory]"]
    assert [report["Bytes"] for report in reports] == [5 * MIB, -5 * MIB]
    after = torch.cuda.memory_allocated()
    assert [report["Total Allocated"] for report in reports] == [after + 5 * MIB, after]
    assert [report["Total Reserved"] for report in reports] == [torch.cuda.memory_reserved()] * 2


@needs_card
def test_cudnn_benchmark_mode():
    conv, images = torch.nn.Conv2d(16, 32, 3), torch.randn(8, 16, 64, 64)
    wanted = conv(images).detach()
    cap(256)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        got = conv.cuda()(images.cuda())
        got.sum().backward()
    torch.testing.assert_close(got.detach().cpu(), wanted, rtol=1e-3, atol=1e-3)
    assert conv.weight.grad.isfinite().all()
