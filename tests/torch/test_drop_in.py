"""What frameworks ask of PyTorch's allocator besides tensors."""

import inspect
import io
import os
import pickle
import sys
from importlib.util import find_spec
from multiprocessing.reduction import ForkingPickler

import devpool
import pytest
from common import MIB, SCRIPTS, UNDER_RUN, cap, empty, fresh, needs_card, run, torch  # noqa: F401
from devpool.torch import _nccl
from torch.multiprocessing import reductions

INSTALLED = "import os, torch, devpool, devpool.torch; devpool.torch.install()\n"


@pytest.fixture
def limit():
    devpool.set_limit("1G", "gpu:0")
    yield 1024 * MIB
    torch.cuda.set_per_process_memory_fraction(1.0)
    devpool.set_limit(None, "gpu:0")


def test_the_fraction_is_of_the_whole_card_under_run():
    script = """
import torch, devpool
for fraction in (0.05, 0.05, 0.08, 0.5):
    torch.cuda.set_per_process_memory_fraction(fraction)
    print(devpool.get_limit("gpu:0").limit_bytes, end=" ")
"""
    total = torch.cuda.mem_get_info()[1]
    limits = run(*UNDER_RUN, "--", sys.executable, "-c", script, DEVPOOL_GPU_LIMIT="10%")
    wanted = [share * total for share in (0.05, 0.05, 0.08, 0.1)]
    assert list(map(int, limits.split())) == pytest.approx(wanted, rel=0.01)


@needs_card
def test_a_pool_that_sleeps_is_charged_once_and_only_awake():
    command = (*UNDER_RUN, "--limit", "2G", "--", sys.executable, SCRIPTS / "sleeping_pool.py")
    assert run(*command) == "512 0"


@pytest.mark.parametrize(
    ("variable", "backend"),
    [("PYTORCH_CUDA_ALLOC_CONF", "cudaMallocAsync"), ("PYTORCH_ALLOC_CONF", "native")],
)
def test_a_backend_setting_is_harmless(variable, backend):
    script = f"""{INSTALLED}
kept = torch.ones(1 << 20).pin_memory().cuda()
torch.cuda.memory._set_allocator_settings("backend:{backend}")
print(torch.cuda.get_allocator_backend(), devpool.stats("gpu:0").live_bytes >> 20)
"""
    assert run(sys.executable, "-c", script, **{variable: f"backend:{backend}"}) == "devpool 4"


def test_settings_may_follow_the_import():
    script = f"""{INSTALLED}
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,per_process_memory_fraction:0.25"
torch.empty(1, device="cuda")
print(torch.cuda.get_allocator_backend(), torch.cuda.get_per_process_memory_fraction())
"""
    assert run(sys.executable, "-c", script) == "devpool 0.25"


def test_the_card_is_as_large_as_the_limit(limit):
    def room():
        return limit - devpool.get_limit("gpu:0").held_bytes

    kept = empty(100)
    empty(200)  # as in PyTorch, the cache is not free
    assert room() <= limit - 300 * MIB and kept.is_cuda
    assert torch.cuda.mem_get_info() == torch.accelerator.get_memory_info() == (room(), limit)
    assert torch.cuda.get_device_properties().total_memory == limit


def test_accelerate_sizes_a_model_for_the_limit(limit):
    utils = pytest.importorskip("accelerate.utils")
    assert limit - 64 * MIB <= utils.get_max_memory()[0] <= limit


@pytest.mark.parametrize("variable", ["DEVPOOL_GPU_LIMIT", "DEVPOOL_GROUP_GPU_LIMIT"])
def test_a_limit_shows_before_the_first_tensor(variable, tmp_path):
    script = f"{INSTALLED}print(*torch.cuda.mem_get_info(), devpool.torch.is_installed())"
    variables = {variable: "2G", "DEVPOOL_GROUP": "team", "DEVPOOL_DIR": str(tmp_path)}
    assert run(sys.executable, "-c", script, **variables) == f"{2 << 30} {2 << 30} True"


def test_the_fraction_leaves_the_size_of_the_card():
    def sizes():
        return torch.cuda.mem_get_info()[1], torch.cuda.get_device_properties().total_memory

    before = sizes()
    torch.cuda.set_per_process_memory_fraction(0.1)
    assert sizes() == before


@pytest.mark.skipif(not find_spec("torch_memory_saver"), reason="torch_memory_saver is missing")
@pytest.mark.parametrize("under", [(), (*UNDER_RUN, "--limit", "2G", "--")], ids=["call", "run"])
def test_a_preloaded_memory_saver_pauses(under):
    from torch_memory_saver import configure_subprocess

    with configure_subprocess():
        assert run(*under, sys.executable, SCRIPTS / "memory_saver.py") == "devpool 256 64 32"


def test_a_shared_tensor_is_pickled_as_pytorch_does():
    names = list(inspect.signature(reductions.rebuild_cuda_tensor).parameters)
    assert names[:2] == ["tensor_cls", "tensor_size"] and names[6] == "storage_device"
    assert reductions.rebuild_cuda_tensor.__module__ == "torch.multiprocessing.reductions"

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.split(".")[0] == "torch"
            if name == "rebuild_cuda_tensor":
                return lambda *args: args
            return super().find_class(module, name)

    arguments = Strict(io.BytesIO(ForkingPickler.dumps(empty(1)))).load()
    torch.UntypedStorage._release_ipc_counter_cuda(*arguments[11:13])
    torch.cuda.ipc_collect()
    assert arguments[1] == (MIB,)


@pytest.mark.skipif("TEST_WHOLE_CARD" not in os.environ, reason="fills the card: TEST_WHOLE_CARD")
@needs_card
def test_libraries_start_after_the_card_was_filled():
    script = f"""{INSTALLED}
x, kept = torch.ones(1, 8, 8, 8).cuda(), []
for size in (1 << 30, 64 << 20, 2 << 20):
    try:
        while True:
            kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
kept.clear()
print((x @ x).max().item(), torch.nn.functional.conv2d(x, x).item())
"""
    assert run(sys.executable, "-c", script) == "8.0 512.0"


def test_snapshots_keep_annotations_and_metadata():
    memory = torch.cuda.memory
    memory._record_memory_history(stacks="python", global_record_annotations=True)
    try:
        memory._set_memory_metadata("layer 3")
        assert memory._get_memory_metadata() == "layer 3"
        with torch.profiler.record_function("forward"):
            kept = empty(5)
        memory._set_memory_metadata("")
        del kept
        snapshot = memory._snapshot()
    finally:
        memory._record_memory_history(None)
    allocation, free = snapshot["device_traces"][0][:2]
    assert (allocation["user_metadata"], free["user_metadata"]) == ("layer 3", "")
    start, end = snapshot["external_annotations"]
    assert [(a["name"], a["stage"]) for a in (start, end)] == [
        ("forward", "START"),
        ("forward", "END"),
    ]
    assert start["time_us"] <= allocation["time_us"] <= end["time_us"]
    assert memory._snapshot()["external_annotations"] == []


def test_retries_count_the_allocations_that_met_pressure():
    def retries():
        return torch.cuda.memory_stats()["num_alloc_retries"]

    cap(100)
    torch.cuda.reset_accumulated_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        empty(80)
    assert retries() == 0
    empty(80)
    assert retries() == 1


@pytest.mark.parametrize(
    ("version", "given", "wanted"),
    [(22705, None, "0"), (0, "0", "0"), (22802, "1", "0"), (22803, None, None), (23000, "1", "1")],
)
def test_an_old_nccl_registers_nothing_in_graphs(version, given, wanted, monkeypatch, recwarn):
    monkeypatch.setattr(os, "environ", {"NCCL_GRAPH_REGISTER": given} if given else {})
    _nccl.avoid_partial_registration(version)
    assert os.environ.get("NCCL_GRAPH_REGISTER") == wanted
    assert len(recwarn) == (given not in (None, wanted))


def test_the_loaded_nccl_is_found():
    assert _nccl.version() // 10000 == torch.cuda.nccl.version()[0]
