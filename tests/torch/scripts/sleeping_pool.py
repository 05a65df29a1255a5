"""Sleeps as vLLM does: a MemPool's own allocator maps pages, and drops them under the tensors.

Prints the MiB that devpool counts with a tensor of 512 MiB, and then asleep.
"""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import devpool
import torch

driver = ctypes.CDLL("libcuda.so.1")
ON_GPU_0, READ_WRITE = (c_int * 8)(1, 0, 1, 0), (c_int * 3)(1, 0, 3)
pages = []


@ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
def allocate(size, device, stream):
    page, address, size, zero = c_uint64(), c_uint64(), c_size_t(size), c_uint64()
    if driver.cuMemCreate(byref(page), size, ON_GPU_0, zero):
        return None
    assert not driver.cuMemAddressReserve(byref(address), size, zero, zero, zero)
    assert not driver.cuMemMap(address, size, zero, page, zero)
    assert not driver.cuMemSetAccess(address, size, READ_WRITE, c_size_t(1))
    pages.append((address, size, page))
    return address.value


def empty(mib):
    return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")


def held():
    return devpool.get_limit("gpu:0").held_bytes >> 20


free = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)(lambda *_: None)
source = torch._C._cuda_customAllocator(*(ctypes.cast(f, c_void_p).value for f in (allocate, free)))
first, pool, base = empty(1), torch.cuda.MemPool(source), held()
with torch.cuda.use_mem_pool(pool):
    weights = empty(512)
    awake = held() - base
    cache = empty(768)
for address, size, page in pages:
    assert not driver.cuMemUnmap(address, size) and not driver.cuMemRelease(page)
asleep = held() - base
empty(1700)
print(awake, asleep, flush=True)
os._exit(0)  # the callbacks must not outlive the interpreter
