"""Programs on several streams that are right with PyTorch's allocator.

On the stand-in, which runs no kernels, these check addresses and waits; on a card, bytes too.
"""

import contextlib
import ctypes

import devpool
import pytest
from common import (  # noqa: F401
    MIB,
    STAND_IN,
    blocked,
    cap,
    cudart,
    empty,
    filled,
    fresh,
    holds,
    needs_card,
    overlap,
    stall,
    stream_waits,
    torch,
)

SIZE = 64 * MIB
on = torch.cuda.stream


@pytest.fixture(autouse=True)
def kernels():
    """Loading a kernel waits for the card, which would hide the races."""
    empty(1).fill_(1).clone()
    stall()
    torch.cuda.synchronize()


def ends_as(tensor, value):
    torch.cuda.synchronize()
    return STAND_IN or holds(tensor, value)


def within(kind):
    return torch.cuda.use_mem_pool(torch.cuda.MemPool()) if kind else contextlib.nullcontext()


@pytest.mark.parametrize("short", [False, True])
@pytest.mark.parametrize("how", ["made there", "recorded"])
def test_a_stream_may_wait_before_the_allocation(how, short):
    main, third, writer = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    if short:
        cap(100)
    with on(third if how == "made there" else main):
        old = empty(64)
    with on(third):
        stall()
        old.fill_(7)
    old.record_stream(third)
    address = old.data_ptr()
    del old
    writer.wait_stream(main)
    waits = stream_waits()
    new = empty(64)
    assert stream_waits() == waits
    assert not overlap(new, address, SIZE) or third.query()
    with on(writer):
        new.fill_(1)
    assert ends_as(new, 1)


@pytest.mark.parametrize("short", [False, True])
def test_a_stream_may_wait_after_the_free(short):
    owner, reader, other = (torch.cuda.Stream() for _ in range(3))
    if short:
        cap(100)
    copy = empty(1)
    with on(owner):
        source = filled(64, 1)
    reader.wait_stream(owner)
    with on(reader):
        stall()
        copy.copy_(source[:MIB])
    address = source.data_ptr()
    del source
    with on(other):
        new = empty(64).fill_(2)
    assert reader.query() if short else not overlap(new, address, SIZE)
    owner.wait_stream(reader)
    torch.cuda.synchronize()
    assert holds(copy, 1)


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("how", ["made there", "recorded", "recorded late"])
def test_a_blocked_stream_holds_no_other_up(how, pooled):
    """It may be a posted receive, which ends only after later work on the main stream."""
    side = torch.cuda.Stream()
    with within(pooled):
        with on(side if how == "made there" else None):
            old = empty(64)
        old.record_stream(side)
        if how != "recorded late":
            old = None
        torch.cuda.synchronize()
        with blocked(side):
            waits, old = stream_waits(), None
            empty(64)
            assert stream_waits() == waits


@pytest.mark.parametrize("pooled", [False, True])
def test_a_recorded_block_is_held_until_every_stream_is_done(pooled):
    quick, slow = torch.cuda.Stream(), torch.cuda.Stream()
    with within(pooled):
        old = empty(64)
        address = old.data_ptr()
        old.record_stream(quick)
        old.record_stream(slow)
        with blocked(slow):
            del old
            meanwhile = empty(64)
        assert not overlap(meanwhile, address, SIZE)
        torch.cuda.synchronize()
        reserved = torch.cuda.memory_reserved()
        assert overlap(empty(64), address, SIZE) and torch.cuda.memory_reserved() == reserved


def test_a_mem_pool_that_is_short_waits_for_a_recorded_block():
    cap(24)
    side, pool = torch.cuda.Stream(), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        kept, old = empty(9), empty(9)
        address = old.data_ptr()
        with on(side):
            stall()
        old.record_stream(side)
        del old
        assert empty(9).data_ptr() == address != kept.data_ptr() and side.query()


def test_memory_changes_streams_inside_use_mem_pool():
    cap(100)
    with on(torch.cuda.Stream()):
        stall()
        empty(80)
    with within(True):
        assert holds(filled(80, 3), 3)


def test_emptying_the_cache_waits_for_a_reader_that_was_not_recorded():
    source, copy, reader = filled(64, 1), empty(64), torch.cuda.Stream()
    with on(reader):
        stall()
        copy.copy_(source)
    reserved = torch.cuda.memory_reserved()
    del source
    torch.cuda.empty_cache()
    assert reader.query() and torch.cuda.memory_reserved() <= reserved - 62 * MIB
    assert holds(copy, 1)


def test_emptying_an_empty_cache_waits_for_nothing():
    side = torch.cuda.Stream()
    torch.cuda.empty_cache()
    with blocked(side):
        torch.cuda.empty_cache()


def test_an_external_stream_reuses_its_block_at_once():
    handle = ctypes.c_void_p()
    assert cudart.cudaStreamCreate(ctypes.byref(handle)) == 0
    external, waits = torch.cuda.ExternalStream(handle.value), stream_waits()
    with blocked(external):
        with on(external):
            address = empty(64).data_ptr()
            dropped_elsewhere = empty(64)
        assert dropped_elsewhere.data_ptr() == address
        del dropped_elsewhere
        assert not overlap(empty(64), address, SIZE)
        with on(external):
            assert empty(64).data_ptr() == address
    assert stream_waits() == waits
    assert cudart.cudaStreamDestroy(handle) == 0


@needs_card
def test_a_posted_receive_ends():
    cupy = pytest.importorskip("cupy")
    spin = """extern "C" __global__ void spin(volatile int *flag) {
        for (long long start = clock64(); !flag[0] && !flag[1];)
            flag[1] = clock64() - start > 4000000000LL;
    }"""
    kernel, side = cupy.RawKernel(spin, "spin"), torch.cuda.Stream()
    flag = torch.zeros(2, dtype=torch.int32, device="cuda")

    def receive():
        torch.cuda.synchronize()
        with cupy.cuda.Stream.from_external(side):
            kernel((1,), (1,), (cupy.uint64(flag.data_ptr()),))

    flag[:1].fill_(1)
    receive()  # loads both kernels
    side.synchronize()
    flag.zero_()
    with on(side):
        empty(256)
    empty(256).record_stream(side)
    receive()
    kept = [empty(256), empty(256)]
    flag[:1].fill_(1)
    torch.cuda.synchronize()
    assert flag.tolist() == [1, 0] and devpool.stats("gpu:0").stream_waits == 0 and kept
