"""An ordinary PyTorch script: cuBLAS, cuDNN, pinned memory, a graph, and then all it can get."""

import torch

BLOCK = 64 << 20


def work():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(), torch.nn.Linear(16 * 30 * 30, 10)
    ).cuda()
    images = torch.randn(32, 3, 32, 32).pin_memory().cuda(non_blocking=True)
    model(images).square().mean().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = (model[2].weight.grad.abs() + torch.zeros(1 << 20, device="cuda")[0]).sum()
    graph.replay()
    return total.item()


def fill():
    blocks = []
    try:
        while len(blocks) < 24:
            blocks.append(torch.empty(BLOCK, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
    return blocks


print("size", torch.cuda.get_device_properties(0).total_memory)
print("total", torch.cuda.mem_get_info()[1])
print("result", work())
torch.cuda.empty_cache()
result = work()
torch.cuda.mem_get_info()
input(f"started {result}\n")
blocks = fill()
input(f"full {len(blocks) * BLOCK}\n")
del blocks
torch.cuda.empty_cache()
print("result_after", work())
