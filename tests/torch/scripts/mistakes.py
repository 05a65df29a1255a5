"""Makes mistakes for compute-sanitizer to find among right work, and prints their addresses."""

import devpool.torch
import torch

devpool.torch.install()


def write(address):
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cuda:0"), 4)
    torch.empty(0, device="cuda").set_(storage).fill_(1)
    torch.cuda.synchronize()
    print(f"mistake {address:#x}", flush=True)


# The kernels of these run long after the free.
side = torch.cuda.Stream()
for size in (1, 250, 1 << 20):
    torch.cuda._sleep(50_000_000)
    shared = torch.ones(size, device="cuda") + 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = shared * 2
    shared.record_stream(side)
    del shared, doubled
graph, total = torch.cuda.CUDAGraph(), torch.zeros(300, device="cuda")
with torch.cuda.graph(graph):
    total += torch.ones(300, device="cuda") * 2
graph.replay()
assert total.cpu().eq(2).all()

tensors = [torch.zeros(size, device="cuda") for size in (250, 256, 256, 3 << 20, 3 << 20)]
for tensor in (tensors[0], tensors[1], tensors[3]):
    write(tensor.data_ptr() + tensor.nbytes)
write(tensors.pop().data_ptr())
torch.cuda.empty_cache()
