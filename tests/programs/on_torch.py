"""Usage: on_torch.py FIRST_SEED COUNT

Runs generated programs on a GPU, under whichever allocator PyTorch has. Prints a line of JSON with
the allocator's name and how each program ended.
"""

import ctypes
import json
import os
import sys

# Streams that share a hardware queue would block each other under any allocator.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import cupy
import numpy
import torch
from generator import CAPTURABLE, MIB, generate

# A check is a kernel of our own, since PyTorch's comparisons would allocate.
KERNELS = cupy.RawModule(
    code=r"""
typedef unsigned long long word;
extern "C" __global__ void check(const word *words, word count, word value, word *wrong) {
    for (word i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
        if (words[i] != value)
            *wrong = 1;
}
extern "C" __global__ void block(volatile word *flag, volatile word *gave_up, word cycles) {
    for (word start = clock64(); !*flag && !*gave_up;)
        if (clock64() - start > cycles)
            *gave_up = 1;
}
"""
)
STALL_CYCLES, PATIENCE_CYCLES = 5_000_000, 4_000_000_000
CHECKED_WRONGLY = [("new", 1, 0, MIB), ("fill", 1, 0, 1), ("check", 1, 0, 2)]
NEVER_UNBLOCKED = [("stall", 0, 0, 0), ("block", 0, 0, 0)]


def launch(kernel, blocks, threads, *arguments):
    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        KERNELS.get_function(kernel)((blocks,), (threads,), tuple(map(numpy.uint64, arguments)))


def external_stream():
    handle, non_blocking = ctypes.c_void_p(), 1
    assert ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), non_blocking) == 0
    return torch.cuda.ExternalStream(handle.value)


class Run:
    def __init__(self, streams, steps):
        self.streams, self.steps = streams, steps
        self.tensors, self.graphs = {}, {}
        self.refused = set()
        self.blocks = 0
        # Whether a check failed, whether a blocked stream gave up, and a flag for each block.
        self.flags = torch.zeros(2 + len(steps), dtype=torch.int64, device="cuda")
        torch.cuda.synchronize()

    def flag(self, index):
        return self.flags.data_ptr() + 8 * index

    def step(self, word, name, stream, number):
        torch.cuda.set_stream(self.streams[stream])
        match word:
            case "limit":
                fraction = number / torch.cuda.get_device_properties(0).total_memory
                torch.cuda.set_per_process_memory_fraction(fraction or 1.0)
            case "new" | "try":
                self.tensors[name] = torch.empty(number, dtype=torch.int64, device="cuda")
            case "fill":
                self.tensors[name].fill_(number)
            case "check":
                tensor = self.tensors[name]
                launch("check", 256, 256, tensor.data_ptr(), len(tensor), number, self.flag(0))
            case "record":
                self.tensors[name].record_stream(self.streams[stream])
            case "drop":
                del self.tensors[name]
            case "wait":
                self.streams[stream].wait_stream(self.streams[number])
            case "stall":
                torch.cuda._sleep(STALL_CYCLES)
            case "block":
                self.blocks += 1
                launch("block", 1, 1, self.flag(1 + self.blocks), self.flag(1), PATIENCE_CYCLES)
            case "unblock":
                self.flags[1 + self.blocks].fill_(1)
            case "sync":
                self.streams[stream].synchronize()
            case "trim":
                torch.cuda.empty_cache()
            case "capture":
                self.graphs[name] = torch.cuda.CUDAGraph()
                # In other modes, PyTorch's allocator cannot grow for a stream outside the capture.
                self.graphs[name].capture_begin(capture_error_mode="relaxed")
            case "end":
                self.graphs[name].capture_end()
            case "replay":
                self.graphs[name].replay()
            case "discard":
                del self.graphs[name]
            case _:
                raise ValueError(word)

    def outcome(self):
        ran_out = False
        for word, name, stream, number in self.steps:
            if name in self.refused:
                continue
            try:
                self.step(word, name, stream, number)
            except torch.OutOfMemoryError:
                # The program goes on without the tensor, so that its capture or block ends.
                self.refused.add(name)
                ran_out |= word != "try"
        torch.cuda.synchronize()
        torch.cuda.set_stream(self.streams[0])
        wrong, hung = self.flags[:2].tolist()
        return "wrong bytes" if wrong else "hung" if hung else "ran out" if ran_out else "right"


def main():
    first, count = map(int, sys.argv[1:])
    # PyTorch allocates and writes tensors of its own for its first graph, unknown to the generator.
    keeper = torch.cuda.CUDAGraph()
    kept = torch.zeros(2, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(keeper):
        kept[1].fill_(1)
    streams = [torch.cuda.default_stream(), *(torch.cuda.Stream() for _ in CAPTURABLE)]
    streams.append(external_stream())

    # These also load the kernels, which would wait for a blocked stream.
    kept[1].fill_(1)
    assert Run(streams, CHECKED_WRONGLY).outcome() == "wrong bytes"
    assert Run(streams, NEVER_UNBLOCKED).outcome() == "hung"

    outcomes = {}
    for seed in range(first, first + count):
        torch.cuda.empty_cache()
        outcomes[seed] = Run(streams, generate(seed)).outcome()
        print(seed, outcomes[seed], file=sys.stderr)
    print(json.dumps({"allocator": torch.cuda.get_allocator_backend(), "outcomes": outcomes}))


if __name__ == "__main__":
    main()
