"""Pauses tensors with a preloaded torch_memory_saver. Prints the MiB that each pause unmapped."""

import ctypes
import os

import devpool.torch
import torch
from torch_memory_saver import torch_memory_saver as saver

devpool.torch.install()
driver = ctypes.CDLL("libcuda.so.1")


def mapped(tensor):
    page = ctypes.c_uint64()
    if driver.cuMemRetainAllocationHandle(ctypes.byref(page), ctypes.c_void_p(tensor.data_ptr())):
        return 0
    assert not driver.cuMemRelease(page)
    return tensor.nbytes >> 20


def pause(tag, tensor):
    torch.cuda.synchronize()
    before = mapped(tensor)
    saver.pause(tag)
    unmapped = before - mapped(tensor)
    saver.resume(tag)
    return unmapped


def filled(mib, value):
    return torch.full((mib << 20,), value, dtype=torch.uint8, device="cuda")


outside, graph = filled(64, 1), torch.cuda.CUDAGraph()
with saver.region("weights", enable_cpu_backup=True):
    weights = filled(256, 2)
with saver.cuda_graph(graph, tag="graph"):
    result = outside + weights[: len(outside)]
# What TMS_INIT_ENABLE=1 does.
ctypes.CDLL(None).tms_set_interesting_region(True)
loose = filled(32, 4)
ctypes.CDLL(None).tms_set_interesting_region(False)

unmapped = pause("weights", weights), pause("graph", result), pause("default", loose)
graph.replay()
assert "TEST_STAND_IN" in os.environ or (result == 3).all()
print(torch.cuda.get_allocator_backend(), *unmapped)
