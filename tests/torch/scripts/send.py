"""Sends tensors to a spawned child, which reads them, writes to them and sends one back."""

import sys

import torch
import torch.multiprocessing as mp

SIZES = (100, 3 << 20, 80 << 20)


def child(tensors, there, back):
    for value, tensor in enumerate(tensors):
        assert (tensor.cpu() == value).all()
        tensor.copy_(torch.full_like(tensor, value + 10, device="cpu"))
    torch.cuda.synchronize()
    del tensor
    tensors.clear()
    back.put((torch.cuda.get_allocator_backend(), torch.arange(1000).cuda()[10:]))
    there.get(timeout=120)
    torch.cuda.ipc_collect()  # PyTorch cannot safely do this while it exits


if __name__ == "__main__":
    if "install" in sys.argv:
        import devpool.torch

        devpool.torch.install()
    spawn = mp.get_context("spawn")
    there, back = spawn.Queue(), spawn.Queue()
    sent = [torch.full((n,), value, dtype=torch.uint8).cuda() for value, n in enumerate(SIZES)]
    process = spawn.Process(target=child, args=(sent, there, back), daemon=True)
    process.start()
    backend, received = back.get(timeout=120)
    assert received.cpu().tolist() == list(range(10, 1000))
    assert [set(tensor.cpu().unique().tolist()) for tensor in sent] == [{10}, {11}, {12}]
    del received, sent
    there.put(None)
    process.join()
    torch.cuda.ipc_collect()
    print(torch.cuda.get_allocator_backend(), backend, process.exitcode)
