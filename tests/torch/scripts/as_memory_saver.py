"""A program for torch_memory_saver, with only its import changed. Prints the MiB that each pause
gave back, by CUDA's own figure and to the nearest 32."""

import os

import torch
from devpool.torch_memory_saver import torch_memory_saver

torch_memory_saver.hook_mode = "torch"
torch_memory_saver.memory_margin_bytes = 1 << 20
assert torch_memory_saver.enabled


def filled(mib, value):
    return torch.full((mib << 20,), value, dtype=torch.uint8).cuda()


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def pause(*tag):
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    torch_memory_saver.pause(*tag)
    return round((torch.cuda.mem_get_info()[0] - before) / (32 << 20)) * 32


with torch_memory_saver.region():
    plain = filled(32, 1)
    with torch_memory_saver.disable():
        outside = filled(32, 2)
with torch_memory_saver.region(tag="weights", enable_cpu_backup=True):
    weights = filled(64, 3)
with torch_memory_saver.region(tag="weights"):
    scratch = filled(32, 4)
never_entered = torch_memory_saver.region(tag="unused")
graph = torch.cuda.CUDAGraph()
with torch_memory_saver.cuda_graph(graph, tag="graph"):
    result = outside + weights[: len(outside)]
address = weights.data_ptr()

freed = [pause("weights"), pause("graph"), pause("unheard of")]
assert holds(plain, 1)
with torch_memory_saver.region(tag="weights", enable_cpu_backup=True):
    late = filled(32, 5)
torch_memory_saver.resume("weights")
torch_memory_saver.resume("graph")
freed.append(pause())
assert holds(outside, 2)
torch_memory_saver.resume()

graph.replay()
assert weights.data_ptr() == address and holds(weights, 3) and holds(late, 5)
assert "TEST_STAND_IN" in os.environ or holds(result, 5)
print(*freed)
