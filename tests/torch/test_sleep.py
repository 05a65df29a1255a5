"""Regions that sleep or are offloaded. The stand-in crashes at a copy from one that sleeps."""

import subprocess
import sys

import devpool
import pytest
from common import (  # noqa: F401
    MIB,
    SCRIPTS,
    STAND_IN,
    cap,
    clean_up,
    compiled,
    empty,
    expect_close,
    filled,
    fresh,
    has_ipc_handle,
    holds,
    needs_card,
    run,
    torch,
)


@pytest.fixture(autouse=True)
def awake():
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)
    devpool.wake()


def live_mib(name):
    return devpool.region_stats(name).live_bytes / MIB


def test_tensors_keep_their_addresses_and_bytes():
    cap(100)
    with devpool.region("weights"):
        tensors = [filled(mib, value) for value, mib in enumerate([0.001, 0.5, 3, 60])]
    outside, addresses = filled(1, 9), [tensor.data_ptr() for tensor in tensors]
    assert devpool.sleep("weights").reserved_bytes == 0
    assert holds(outside, 9) and holds(filled(90, 8), 8)
    devpool.wake("weights")
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))


def test_a_sleeping_tensor_is_allocated_but_not_reserved():
    def figures():
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    allocated, reserved = figures()
    with devpool.region("weights"):
        tensor = empty(64)
    assert figures() == (allocated + 64 * MIB, reserved + 64 * MIB)
    devpool.sleep("weights")
    assert figures() == (allocated + 64 * MIB, reserved)
    assert torch.cuda.max_memory_reserved() == reserved + 64 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    for segment in torch.cuda.memory_snapshot():
        assert segment["allocated_size"] <= segment["total_size"]
    del tensor
    assert figures() == (allocated, reserved)


def test_empty_cache_keeps_the_host_copies():
    with devpool.region("weights"):
        tensor = filled(16, 3)
    devpool.sleep("weights")
    devpool.wake("weights")
    empty(64)
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 62 * MIB
    assert devpool.sleep("weights", unchanged=True).copied_bytes == 0
    devpool.wake("weights")
    assert holds(tensor, 3)


def test_a_backward_pass_allocates_in_the_region():
    weight = torch.ones(MIB, device="cuda", requires_grad=True)
    loss = (weight * 3).sum()
    with devpool.region("gradients"):
        loss.backward()
    assert live_mib("gradients") == 4 and torch.autograd.is_multithreading_enabled()
    expect_close(weight.grad.cpu(), torch.full((MIB,), 3.0))


@pytest.mark.parametrize("pooled", [False, True])
def test_allocating_in_a_sleeping_region_raises(pooled):
    scope = torch.cuda.use_mem_pool(torch.cuda.MemPool()) if pooled else torch.no_grad()
    with scope, devpool.region("weights"):
        tensor = filled(2, 1)
        devpool.sleep("weights")
        with pytest.raises(RuntimeError, match='"weights" is asleep'):
            empty(2)
        devpool.wake("weights")
        assert holds(filled(2, 2), 2) and holds(tensor, 1)


def test_what_was_first_used_in_a_region_works_while_that_sleeps():
    names = ["graph"] if STAND_IN else ["matmul", "addmm", "graph", "lstm"]
    assert run(sys.executable, SCRIPTS / "first_use.py", *names).split() == names


def captured(source, factor, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = (source + 1) * factor
    return graph, result


def expect_replay(graph, result, value):
    graph.replay()
    expect_close(result.cpu(), torch.full(result.shape, float(value)))


def test_only_a_graph_in_a_region_sleeps(capfd):
    source = torch.ones(4 * MIB).cuda()
    with devpool.region("graph"):
        inside = captured(source, 2)
    outside = captured(source, 3)
    assert not has_ipc_handle(inside[1]) and has_ipc_handle(outside[1])
    asleep = devpool.sleep("graph")
    assert (asleep.reserved_bytes, asleep.asleep_bytes) == (0, 32 * MIB)
    assert capfd.readouterr().err == ""
    expect_replay(*outside, 6)
    assert devpool.sleep().reserved_bytes >= 32 * MIB
    assert "could not leave the GPU" in capfd.readouterr().err
    devpool.wake()
    expect_replay(*inside, 4)
    expect_replay(*outside, 6)


def test_graphs_that_share_a_pool_sleep_apart():
    source, pool, graphs = torch.ones(MIB).cuda(), torch.cuda.graph_pool_handle(), {}
    for factor, name in enumerate(["first", "second"]):
        with devpool.region(name):
            graphs[name] = (*captured(source, factor + 1, pool), 2 * (factor + 1))
    for name, other in [("first", "second"), ("second", "first")]:
        assert live_mib(name) >= 8 and devpool.sleep(name, discard=True).reserved_bytes == 0
        expect_replay(*graphs[other])
        devpool.wake(name)


def test_a_sleeping_graph_can_be_dropped():
    with devpool.region("graph"):
        graph = captured(torch.ones(MIB).cuda(), 2)
    devpool.sleep("graph")
    del graph
    clean_up()
    assert live_mib("graph") == 0


def test_a_sleep_in_a_capture_is_refused_and_ruins_nothing():
    graph = torch.cuda.CUDAGraph()
    with devpool.region("weights"):
        source = torch.ones(MIB).cuda()
    with torch.cuda.graph(graph):
        result = source * 3
        with pytest.raises(devpool.Error, match="capture"):
            devpool.sleep("weights")
    expect_replay(graph, result, 3)


def test_a_mem_pool_keeps_a_regions_tensors_apart():
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        before = filled(2, 1)
        with devpool.region("pooled"):
            inside = filled(2, 2)
        assert devpool.sleep("pooled").reserved_bytes == 0
        assert holds(filled(2, 3), 3) and holds(before, 1)
    devpool.wake("pooled")
    assert holds(inside, 2)


@pytest.mark.parametrize("backend", ["cudagraphs", pytest.param("inductor", marks=needs_card)])
def test_a_compiled_function_sleeps_with_its_graphs(backend):
    function = compiled(lambda x: (x + 1) * 2, backend)
    for step in range(5):
        with devpool.region("compiled"), torch.no_grad():
            result = function(torch.full((MIB,), float(step)).cuda())
        asleep = devpool.sleep("compiled")
        assert asleep.reserved_bytes == 0 and asleep.asleep_bytes >= 4 * MIB
        devpool.wake("compiled")
        expect_close(result.cpu(), torch.full((MIB,), 2.0 * step + 2))
        del result
    assert any(s["segment_pool_id"] != (0, 0) for s in torch.cuda.memory_snapshot())
    torch._dynamo.reset()


def test_offloaded_tensors_stay_usable():
    with devpool.region("state"):
        first = torch.ones(MIB).cuda()
        devpool.offload("state")
        second = first + first
    stats = devpool.region_stats("state")
    assert stats.reserved_bytes == 0 and stats.host_bytes >= 8 * MIB and holds(first, 1)
    assert devpool.wake("state").host_bytes == 0
    expect_close(second.cpu(), torch.full((MIB,), 2.0))


def test_a_sleep_without_the_adapter_warns():
    program = "import devpool, torch; torch.cuda.init(); devpool.sleep()"
    assert "devpool.torch.install()" in run(
        sys.executable, "-Werror::RuntimeWarning", "-c", program, status=1
    )


def test_a_program_for_torch_memory_saver_needs_only_another_import():
    assert run(sys.executable, SCRIPTS / "as_memory_saver.py") == "96 32 0 192"


@pytest.mark.parametrize("retains", [False, True])
def test_the_savers_copies_outlast_a_resume_only_if_asked(retains, monkeypatch):
    from devpool.torch_memory_saver import torch_memory_saver as saver

    monkeypatch.setattr(saver, "retain_cpu_backup", retains)
    with saver.region("saved", enable_cpu_backup=True):
        tensor = filled(8, 1)
    saver.pause("saved")
    saver.resume("saved")
    assert devpool.region_stats("saved").host_copy_bytes == retains * 8 * MIB and holds(tensor, 1)


@needs_card
@pytest.mark.parametrize("page", ["sleep.md", "overflow.md"])
def test_the_manuals_example_runs(page):
    text = (SCRIPTS.parents[2] / "docs" / page).read_text()
    example = text.split("```python\n")[1].split("```")[0]
    done = subprocess.run([sys.executable, "-c", example], stdout=subprocess.PIPE, check=True)
    assert done.stdout.startswith(b"tensor(")
