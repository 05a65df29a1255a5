"""The adapters and buffers on a real card. Each check runs in a process of its own, and can be run
alone: python test_gpu.py NAME."""

import faulthandler
import importlib.util
import json
import multiprocessing
import pickle
import sys
import threading

from processes import MIB, python

CHECKS = {}
# Waits about a fifth of a second, and then copies.
SLOW_COPY = """
extern "C" __global__ void slow_copy(int *to, const int *from) {
    for (long long start = clock64(); clock64() - start < 300000000;) {}
    to[threadIdx.x] = *(const volatile int *)&from[threadIdx.x];
}"""
# A posted receive: it waits for flags[0], and after about two seconds sets flags[1] and gives up.
RECEIVE = """
extern "C" __global__ void receive(volatile int *flags) {
    for (long long start = clock64(); !flags[0];)
        if (clock64() - start > 4000000000) { flags[1] = 1; return; }
}"""


def needs(*modules):
    return lambda check: CHECKS.setdefault(check.__name__, (check, modules))[0]


def refused(kind, call):
    try:
        call()
    except kind as error:
        return "limit" in str(error)
    return False


@needs("cupy")
def cupy_arrays(devpool):
    import cupy
    import cupyx
    import numpy

    devpool.cupy.install()
    devpool.set_limit("256M")
    with devpool.tag("cupy"):
        x = cupy.asarray(numpy.arange(MIB, dtype="int32"))
    assert devpool.tag_stats()["cupy"].live_bytes == 4 * MIB
    pinned = cupyx.empty_pinned(MIB, "int32")
    assert devpool.stats("pinned").live_bytes >= 4 * MIB
    assert (x + x).get(out=pinned)[-1] == 2 * (MIB - 1)
    assert refused(cupy.cuda.memory.OutOfMemoryError, lambda: cupy.empty(256 * MIB, "uint8"))
    for _ in range(20):
        with cupy.cuda.Stream(non_blocking=True):
            cupy.zeros(200 * MIB, "uint8")
    assert devpool.stats().peak_reserved_bytes <= 256 * MIB
    assert cupy.get_default_memory_pool().total_bytes() == 0

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        y = (x + x) + x
        graph = stream.end_capture()
        graph.launch()
        assert y.get()[5] == 15


@needs("cupy")
def cupy_streams(devpool):
    import cupy
    import numpy

    devpool.cupy.install()
    slow_copy = cupy.RawKernel(SLOW_COPY, "slow_copy")
    result = cupy.zeros(32, "int32")
    devpool.set_limit(devpool.stats().reserved_bytes + 96 * MIB)
    source = cupy.asarray(numpy.full(16 * MIB, 7, "int32"))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        slow_copy((1,), (32,), (result, source))
        del source
    with cupy.cuda.Stream(non_blocking=True):
        successor = cupy.zeros(16 * MIB, "int32")
    cupy.cuda.Device().synchronize()
    assert result.get().tolist() == [7] * 32 and successor.get().max() == 0


@needs("cupy")
def cupy_sleeps(devpool):
    import cupy

    devpool.cupy.install()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        with devpool.region("model"):
            x = cupy.arange(16 * MIB, dtype="int32")
            assert ((x + x) + x).get()[5] == 15  # loads the kernel
            stream.begin_capture()
            y = (x + x) + x
            graph = stream.end_capture()
        address, outside = x.data.ptr, cupy.full(MIB, 7, "int32")
        for leave in (devpool.sleep, devpool.offload):
            x += 1
            assert leave("model").reserved_bytes == 0
            assert int(outside.sum()) == 7 * MIB
            assert devpool.wake("model").reserved_bytes >= 128 * MIB
            graph.launch()
            assert (y.get() == 3 * x.get()).all()
        assert x.data.ptr == address and x.get()[-1] == 16 * MIB + 1


@needs("cupy")
def cupy_transforms_while_a_region_sleeps(devpool):
    import cupy
    import numpy

    devpool.cupy.install()
    signal = numpy.cos(numpy.arange(1_000_003)).astype("complex64")  # a prime needs a work area
    outside = cupy.asarray(signal)
    with devpool.region("first"):
        inside = cupy.fft.fft(outside)
    wanted = inside.get()
    assert devpool.region_stats("first").live_bytes > inside.nbytes + MIB
    assert devpool.sleep("first").reserved_bytes == 0
    assert (cupy.fft.fft(outside).get() == wanted).all()
    devpool.wake("first")
    assert (inside.get() == wanted).all()


@needs("cupy")
def cupy_replays_a_transform_after_a_sleep(devpool):
    import cupy

    devpool.cupy.install()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        signal = cupy.cos(cupy.arange(1_000_003)).astype("complex64")
        wanted = cupy.fft.fft(signal).get()
        stream.begin_capture()
        result = cupy.fft.fft(signal)
        graph = stream.end_capture()
        with devpool.region("other"):
            cupy.ones(MIB)
        devpool.sleep("other")
        others = [cupy.zeros(MIB, "int64") for _ in range(16)]
        graph.launch()
        assert (result.get() == wanted).all() and not any(array.get().any() for array in others)


@needs("cupy")
def cupy_overflows(devpool):
    import cupy

    devpool.cupy.install()
    devpool.set_limit("128M")
    with devpool.overflow("256M"):
        arrays = [cupy.full(25 * MIB, value, "int32") for value in (1, 2)]
    assert devpool.stats().overflow_bytes >= 72 * MIB
    assert refused(cupy.cuda.memory.OutOfMemoryError, lambda: cupy.empty(100 * MIB, "uint8"))
    arrays[1] += arrays[0]
    del arrays[0]
    assert devpool.wake().host_bytes == 0 and (arrays[0].get() == 3).all()


def cupy_with_streams(devpool, count):
    """Kernels are loaded now, since loading one later would wait for the card."""
    import cupy

    devpool.cupy.install()
    kernel = cupy.RawKernel(SLOW_COPY, "slow_copy")
    sevens = cupy.full(32, 7, "int32")
    sevens[:1].fill(7)
    sevens.fill(7)
    kernel((1,), (32,), (sevens, sevens))
    cupy.cuda.Device().synchronize()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(count)]
    return cupy, lambda to, source: kernel((1,), (32,), (to, source)), sevens, streams


def with_room_and_without(devpool, cupy):
    """The second time, one array of 64 MiB fits and two do not."""
    for limited in (False, True):
        cupy.cuda.Device().synchronize()
        devpool.trim()
        devpool.set_limit(devpool.stats().reserved_bytes + 96 * MIB if limited else None)
        yield
    assert devpool.stats().stream_waits == 0
    devpool.set_limit(None)


@needs("cupy")
def cupy_waits_and_then_allocates(devpool):
    cupy, slow_copy, sevens, (main, third, writer) = cupy_with_streams(devpool, 3)
    for _ in with_room_and_without(devpool, cupy):
        with third:
            slow_copy(cupy.empty(16 * MIB, "int32"), sevens)
        writer.wait_event(main.record())
        with main:
            out = cupy.empty(16 * MIB, "int32")
        with writer:
            out.fill(1)
        cupy.cuda.Device().synchronize()
        assert (out.get() == 1).all()
        del out


@needs("cupy")
def cupy_frees_and_then_waits(devpool):
    cupy, slow_copy, seen, (own, reader, third) = cupy_with_streams(devpool, 3)
    for _ in with_room_and_without(devpool, cupy):
        with own:
            source = cupy.full(16 * MIB, 5, "int32")
        own.synchronize()
        with reader:
            slow_copy(seen, source)
        with own:
            del source
        with third:
            cupy.zeros(16 * MIB, "int32")
        own.wait_event(reader.record())
        cupy.cuda.Device().synchronize()
        assert seen.get().tolist() == [5] * 32


@needs("cupy")
def cupy_allocates_beside_a_posted_receive(devpool):
    cupy, _, flags, (main, side) = cupy_with_streams(devpool, 2)
    receive = cupy.RawKernel(RECEIVE, "receive")
    receive((1,), (1,), (flags,))
    for recorded in (False, True):
        flags.fill(0)
        with main if recorded else side:
            block = cupy.empty(64 * MIB, "uint8")
        if recorded:
            devpool.cupy.record_stream(block, side)
        del block
        cupy.cuda.Device().synchronize()
        with side:
            receive((1,), (1,), (flags,))
        with main:
            cupy.empty(64 * MIB, "uint8")
            flags[:1].fill(1)
        cupy.cuda.Device().synchronize()
        assert flags.get()[1] == 0, "the receive timed out"


@needs("cupy")
def cupy_captures_survive_a_trim(devpool):
    cupy, _, sevens, (stream,) = cupy_with_streams(devpool, 1)
    sevens += 1
    for capturing in (stream, cupy.cuda.Stream()):
        with stream:
            cupy.zeros(64 * MIB, "uint8")
        dropped = cupy.zeros(MIB, "uint8")
        with capturing:
            capturing.begin_capture()
            del dropped
            thread = threading.Thread(target=devpool.trim)
            thread.start()
            thread.join()
            sevens += 1
            capturing.end_capture().launch()
        cupy.cuda.Device().synchronize()
    assert sevens.get()[0] == 10
    devpool.trim()
    assert devpool.stats().reserved_bytes < 64 * MIB


@needs("cupy")
def cupy_frees_blocks_of_streams_that_it_cannot_use(devpool):
    cupy, slow_copy, sevens, _ = cupy_with_streams(devpool, 0)
    blocks = []

    def work_on(stream):
        with stream:
            blocks.append(cupy.empty(16 * MIB, "int32"))
            slow_copy(blocks[-1], sevens)

    def on_another_threads():
        thread = threading.Thread(target=work_on, args=(cupy.cuda.Stream.ptds,))
        thread.start()
        thread.join()

    def on_a_destroyed_one():
        handle = cupy.cuda.runtime.streamCreateWithFlags(1)
        work_on(cupy.cuda.ExternalStream(handle))
        cupy.cuda.runtime.streamDestroy(handle)

    for start_work in (on_another_threads, on_a_destroyed_one):
        for _ in with_room_and_without(devpool, cupy):
            start_work()
            with cupy.cuda.Stream.ptds:
                blocks.clear()
                successor = cupy.zeros(16 * MIB, "int32")
            cupy.cuda.Device().synchronize()
            assert not successor.get().any()
            del successor


@needs("cupy")
def a_forked_worker_reads_cupys_pinned_array(devpool):
    import cupyx

    devpool.cupy.install()
    pinned = cupyx.zeros_pinned(4 * MIB, "uint8")
    pinned[-1] = 42
    worker = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(int(pinned[-1])))
    worker.start()
    worker.join()
    assert worker.exitcode == 42


@needs("cupy")
def buffers_with_cupy(devpool):
    import cupy
    import numpy

    slow_copy = cupy.RawKernel(SLOW_COPY, "slow_copy")
    for new_stream in (lambda: cupy.cuda.Stream.null, lambda: cupy.cuda.Stream(non_blocking=True)):
        buffer = devpool.Buffer(64, "int32")
        with buffer.on_host() as side:
            numpy.asarray(side)[32:] = 5
        with new_stream(), buffer.on_device() as side:
            array = cupy.from_dlpack(side)
            slow_copy((1,), (32,), (array[:32], array[32:]))
        assert numpy.array(buffer).tolist() == [5] * 64
        assert cupy.asarray(buffer.on_device(writable=False)).data.ptr == array.data.ptr
    borrowed = devpool.from_dlpack(own := cupy.asarray(numpy.arange(4.0)))
    assert cupy.from_dlpack(borrowed).data.ptr == own.data.ptr
    assert numpy.array(borrowed).tolist() == [0, 1, 2, 3]


@needs("torch")
def buffers_and_snapshots_with_torch(devpool):
    import numpy
    import torch
    from processes import command

    torch.cuda.init()
    weights = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.memory._record_memory_history(stacks="python")
    torch.empty(8 * MIB, dtype=torch.uint8, device="cuda")
    try:
        torch.empty(1 << 40, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        data = pickle.dumps(torch.cuda.memory._snapshot())
    for oom, peak in (("none", 40 * MIB), ("last", weights.nbytes + (1 << 40))):
        trace = command("convert", "-", "--oom", oom, stdin=data)[0].encode()
        replay = ("replay", "-", "--device", "sim:0", "--json")
        out, _ = command(*replay, stdin=trace, DEVPOOL_SIM_MEMORY="2T")
        assert json.loads(out)["peak_live_bytes"] == peak

    buffer = devpool.Buffer((2, 3), torch.float32)
    numpy.asarray(buffer)[:] = 2
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.from_dlpack(buffer)
        torch.cuda._sleep(200_000_000)
        tensor += 1
    assert numpy.asarray(buffer).tolist() == [[3] * 3] * 2
    assert torch.from_dlpack(devpool.from_dlpack(tensor)).data_ptr() == tensor.data_ptr()


def read_shared(handle, results):
    with handle as array:
        results.put(array.copy_to_host().tolist())


@needs("numba_cuda")
def numba_arrays(devpool):
    import numpy
    from numba import cuda

    devpool.numba.install()
    devpool.set_limit("256M")
    # numba-cuda 0.30's compiler names this alias, which NumPy 2.5 has dropped.
    numpy.__dict__.setdefault("row_stack", numpy.vstack)

    @cuda.jit
    def double(values):
        values[cuda.threadIdx.x] *= 2

    array = cuda.to_device(numpy.arange(32))
    double[1, 32](array)
    assert array.copy_to_host()[31] == 62 and devpool.stats().live_blocks == 1
    assert cuda.current_context().get_memory_info().total == 256 * MIB
    assert refused(MemoryError, lambda: cuda.device_array(256 * MIB, "uint8"))
    buffer = devpool.Buffer(32, "int64")
    numpy.asarray(buffer)[:] = 4
    with buffer.on_device() as side:
        double[1, 32](side)
    assert numpy.array(buffer).tolist() == [8] * 32


@needs("numba_cuda")
def numba_sharing_and_closing(devpool):
    import numpy
    from numba import cuda

    devpool.numba.install()
    array = cuda.to_device(numpy.arange(8))
    spawn = multiprocessing.get_context("spawn")
    results = spawn.Queue()
    child = spawn.Process(target=read_shared, args=(array[4:].get_ipc_handle(), results))
    child.start()
    cuda.current_context().synchronize()
    assert results.get(timeout=30) == [4, 5, 6, 7]
    child.join()
    cuda.close()
    fresh = cuda.to_device(numpy.arange(3))
    del array
    assert fresh.copy_to_host().tolist() == [0, 1, 2] and devpool.stats().live_blocks == 1


@needs("cupy", "numba_cuda", "rmm")
def one_pool_for_cupy_numba_and_rmm(devpool):
    import cupy
    import rmm
    from numba import cuda

    for adapter in (devpool.cupy, devpool.numba, devpool.rmm):
        adapter.install()
    devpool.set_limit("256M")
    assert rmm.DeviceBuffer.to_device(b"there and back").tobytes() == b"there and back"
    stream = rmm.pylibrmm.stream.Stream()
    makers = [
        lambda: cupy.zeros(200 * MIB, "uint8"),
        lambda: cuda.device_array(200 * MIB, "uint8"),
        lambda: rmm.DeviceBuffer(size=200 * MIB, stream=stream),
    ]
    for make in makers:
        held = make()
        assert all(refused(MemoryError, other) for other in makers)
        del held
    assert devpool.stats().peak_reserved_bytes <= 256 * MIB
    globals()["left_at_exit"] = [rmm.DeviceBuffer(size=1), cupy.empty(1), cuda.device_array(1)]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", CHECKS)


def test_on_a_gpu(name):
    import devpool
    import pytest

    if not any(device.name.startswith("gpu:") for device in devpool.devices()):
        pytest.skip("there is no GPU")
    if missing := [module for module in CHECKS[name][1] if not importlib.util.find_spec(module)]:
        pytest.skip(f"{missing[0]} is not installed")
    assert "Exception ignored" not in python(__file__, name)[1]


if __name__ == "__main__":
    faulthandler.enable()
    CHECKS[sys.argv[1]][0](importlib.import_module("devpool"))
    print(sys.argv[1], "passed")
