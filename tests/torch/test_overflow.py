"""Tensors that overflow into host memory, and the searches that must not see it."""

import devpool
import pytest
from common import MIB, cap, empty, expect_close, filled, fresh, holds, needs_card, torch  # noqa: F401


@pytest.fixture(autouse=True)
def overflowing():
    with devpool.overflow("1G"):
        yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    devpool.wake()


def test_a_spike_overflows_and_what_lasts_comes_back_at_a_wake():
    cap(64)
    spike, lasting = filled(60, 1), filled(40, 2)
    assert devpool.stats().overflow_bytes >= 36 * MIB and holds(spike, 1) and holds(lasting, 2)
    assert torch.cuda.memory_reserved() <= devpool.get_limit().limit_bytes
    del spike
    assert devpool.wake().host_bytes == 0 and holds(lasting, 2)


def test_the_free_memory_does_not_include_it():
    cap(64)
    seen = torch.cuda.mem_get_info()
    with devpool.overflow(0):
        assert torch.cuda.mem_get_info() == pytest.approx(seen, abs=256 * MIB)


def test_a_search_for_the_batch_size_can_hide_it():
    cap(64)
    with devpool.overflow(0), pytest.raises(torch.OutOfMemoryError):
        empty(100)
    assert devpool.stats().peak_overflow_bytes == 0
    empty(100)
    with devpool.overflow(0), pytest.raises(torch.OutOfMemoryError):
        empty(100)  # nor does it get the host's pages that the last one left
    with pytest.raises(torch.OutOfMemoryError):
        empty(1200)


def test_a_capture_does_not_overflow():
    cap(64)
    source, graph = torch.ones(MIB).cuda(), torch.cuda.CUDAGraph()
    with devpool.region("graph"), torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            empty(100)
        result = source * 3
    graph.replay()
    expect_close(result.cpu(), torch.full((MIB,), 3.0))


@needs_card
def test_cudnns_search_does_not_overflow_and_later_tensors_do():
    layer, images = torch.nn.Conv2d(64, 64, 5).cuda(), torch.ones(16, 64, 96, 96).cuda()
    cap(200)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True), torch.no_grad():
        result = layer(images)
    assert devpool.stats().peak_overflow_bytes == 0 and result.isfinite().all()
    assert holds(filled(300, 1), 1) and devpool.stats().peak_overflow_bytes > 0
