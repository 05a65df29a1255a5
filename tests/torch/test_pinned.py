"""PyTorch's pinned host memory on devpool's pinned pool."""

import os
import sys

import devpool
import pytest
from common import (  # noqa: F401
    MIB,
    SCRIPTS,
    UNDER_RUN,
    blocked,
    empty,
    fresh,
    holds,
    needs_card,
    overlap,
    run,
    stall,
    torch,
)


@pytest.fixture(autouse=True)
def on_devpool():
    devpool.torch.install(pinned=True)
    torch._C._host_emptyCache()
    yield
    devpool.set_limit(None, "pinned")


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def stats():
    return devpool.stats("pinned")


def test_a_block_holds_little_more_than_its_size_and_the_statistics_say_so():
    torch.cuda.reset_accumulated_host_memory_stats()
    torch.cuda.reset_peak_host_memory_stats()
    size = 256 * MIB + 1
    tensor = pinned(size)
    seen = torch.cuda.host_memory_stats()
    assert size <= seen["active_bytes.current"] <= stats().reserved_bytes <= 1.01 * size
    assert seen["allocated_bytes.current"] == stats().reserved_bytes
    assert seen["active_requests.current"] == seen["allocations.current"] == 1
    del tensor
    torch._C._host_emptyCache()
    seen = torch.cuda.host_memory_stats()
    assert seen["active_bytes.current"] == seen["allocated_bytes.current"] == 0
    assert seen["num_host_alloc"] == seen["num_host_free"] == 1
    assert seen["allocated_bytes.peak"] == seen["allocated_bytes.freed"] >= size
    assert stats().reserved_bytes == 0


def test_blocks_of_a_page_or_more_start_on_one():
    tensors = [pinned(size) for size in (0, 1, 4096, 513, 5000, 100, 3 * MIB + 1, MIB + 1)]
    assert all(t.data_ptr() % (4096 if t.nbytes >= 4096 else 512) == 0 for t in tensors)


def test_the_limit_refuses_and_the_program_goes_on():
    devpool.set_limit("64M", "pinned")
    kept = pinned(40 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="limit of 64 MiB on pinned"):
        pinned(40 * MIB)
    del kept
    assert pinned(64 * MIB).nbytes == stats().reserved_bytes


@pytest.mark.parametrize("direction", ["up", "down", "view", "borrowed"])
def test_a_block_waits_for_its_copies_and_for_nothing_else(direction):
    copier, other = torch.cuda.Stream(), torch.cuda.Stream()
    host, card = pinned(8 * MIB).fill_(7), empty(8)
    start, before = host.data_ptr(), stats()
    with blocked(copier), torch.cuda.stream(copier):
        if direction == "down":
            host.copy_(card, non_blocking=True)
        elif direction == "view":
            card[512:].copy_(host[512:], non_blocking=True)
        else:
            card.copy_(host if direction == "up" else torch.from_numpy(host.numpy()), True)
        del host
        second = pinned(8 * MIB).fill_(9)
        assert not overlap(second, start, 8 * MIB)
    assert direction == "down" or holds(card[512:], 7)
    with blocked(other):
        assert pinned(8 * MIB).data_ptr() == start
    assert (stats().device_events, stats().host_waits) == (before.device_events, before.host_waits)


def test_a_stream_of_copies_fits_under_a_tight_limit():
    devpool.set_limit("16M", "pinned")
    cards = [empty(8) for _ in range(6)]
    stall()
    for value, card in enumerate(cards):
        card.copy_(pinned(8 * MIB).fill_(value), non_blocking=True)
    assert all(holds(card, value) for value, card in enumerate(cards))


def test_a_non_blocking_copy_to_the_host_lands_in_the_pool():
    host = torch.arange(1000).to("cuda", non_blocking=True).to("cpu", non_blocking=True)
    torch.cuda.synchronize()
    assert host.tolist() == list(range(1000)) and stats().live_blocks == 1


@pytest.mark.parametrize("born", ["before", "inside", "inside, never copied"])
def test_a_graph_keeps_its_pinned_blocks_until_it_is_gone(born):
    card, graph = empty(4), torch.cuda.CUDAGraph()
    host = pinned(4 * MIB) if born == "before" else None
    with torch.cuda.graph(graph):
        host = (pinned(4 * MIB) if host is None else host).fill_(5)
        start = host.data_ptr()
        card.copy_(empty(4) if born.endswith("copied") else host, non_blocking=True)
        del host
    torch._C._host_emptyCache()
    assert not overlap(pinned(4 * MIB).fill_(6), start, 4 * MIB)
    graph.replay()
    assert born.endswith("copied") or holds(card, 5)
    del graph
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    assert stats().reserved_bytes == 0


@needs_card
def test_pytorch_sees_the_memory_as_pinned():
    tensor = torch.arange(1 << 20).pin_memory()
    assert tensor.is_pinned() and tensor[-1:].is_pinned() and tensor.untyped_storage().is_pinned()
    assert tensor.pin_memory().data_ptr() == tensor.data_ptr() and stats().live_blocks == 1
    assert not tensor.clone().is_pinned()


def test_a_forked_child_shares_a_tensor_and_may_drop_it(capfd):
    host = pinned(4 * MIB).fill_(3)
    empty(4).copy_(host, non_blocking=True)
    torch.cuda.synchronize()
    if not (child := os.fork()):
        try:
            seen = int(host[-1])
            host[0] = 9
            del host
            with pytest.raises(RuntimeError):
                pinned(1)
            os._exit(seen)
        finally:
            os._exit(99)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3 and host[0] == 9
    assert "devpool" not in capfd.readouterr().err


@needs_card
def test_an_unedited_data_loader_pins_under_the_limit():
    script = (*UNDER_RUN, "--", sys.executable, SCRIPTS / "loader.py")
    assert run(*script, DEVPOOL_TORCH_PINNED="on", DEVPOOL_PINNED_LIMIT="48M") == "True"


def test_the_variable_turns_it_on_and_earlier_tensors_stay_with_pytorch():
    script = """
import os, torch, devpool.torch
devpool.torch.install(pinned=False)
early = torch.empty(1000, pin_memory=True)
devpool.torch.install()
late = torch.empty(1000, pin_memory=True)
early.to("cuda", non_blocking=True), late.to("cuda", non_blocking=True)
del early
print(devpool.stats("pinned").live_bytes)
"""
    assert run(sys.executable, "-c", script, DEVPOOL_TORCH_PINNED=" On") == "4000"
