"""A child drops received tensors while another stream is busy, and says which drops waited."""

import ctypes
import os

import torch
import torch.multiprocessing as mp

SMALL, LARGE = 100 << 10, 12 << 20


def child(pipe):
    tensors, busy, waited = pipe.recv(), torch.cuda.Stream(), []
    for value, tensor in enumerate(tensors.values()):
        assert (tensor.cpu() == value).all()
    del tensor
    tensors["recorded"].record_stream(busy)
    for name in list(tensors):
        if busy.query() and "TEST_STAND_IN" in os.environ:
            ctypes.CDLL(None).stand_in_stall(ctypes.c_void_p(busy.cuda_stream))
        elif busy.query():
            with torch.cuda.stream(busy):
                torch.cuda._sleep(1_000_000_000)
        del tensors[name]
        if busy.query():
            waited.append(name)
    pipe.send(waited)


if __name__ == "__main__":
    # Twenty lie on the first page, and the next reaches into the second. Some stay on each.
    names = [*map(str, range(1, 23)), "recorded", "large", "last"]
    sizes = {name: LARGE if name == "large" else SMALL for name in names}
    made = {
        name: torch.empty(size, dtype=torch.uint8, device="cuda") for name, size in sizes.items()
    }
    sent = {name: made[name] for name in (*names[1:-1], names[0], "last")}
    for value, tensor in enumerate(sent.values()):
        tensor.copy_(torch.full_like(tensor, value, device="cpu"))
    spawn = mp.get_context("spawn")
    here, there = spawn.Pipe()
    process = spawn.Process(target=child, args=(there,), daemon=True)
    process.start()
    there.close()
    here.send(sent)
    # The first tensor keeps the first page, unless one page holds them all.
    print(*(name for name in here.recv() if name != names[0]))
    process.join()
    del made, sent, tensor
    torch.cuda.ipc_collect()
