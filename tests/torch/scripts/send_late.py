"""Sends a tensor to a spawned child that starts without PyTorch."""

import multiprocessing
import sys


def child(pipe):
    had_torch = "torch" in sys.modules
    total = int(pipe.recv().cpu().sum())
    pipe.send((had_torch, sys.modules["torch"].cuda.get_allocator_backend(), total))


if __name__ == "__main__":
    import devpool.torch
    import torch

    devpool.torch.install()
    spawn = multiprocessing.get_context("spawn")
    here, there = spawn.Pipe()
    process = spawn.Process(target=child, args=(there,), daemon=True)
    process.start()
    there.close()
    sent = torch.arange(10).cuda()
    here.send(sent)
    print(*here.recv())
    process.join()
    torch.cuda.ipc_collect()
