"""Runs a Triton kernel on each of eight tensors of 64 MiB, and says how many came out right."""

import sys

import torch
import triton
import triton.language as tl

TENSORS, WORDS, TILE = 8, 16 << 20, 1024


@triton.jit
def scale(words, factor, TILE: tl.constexpr):
    places = words + tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(places, tl.load(places) * factor)


tensors = [torch.arange(WORDS, dtype=torch.int32, device="cuda") for _ in range(TENSORS)]
for tensor in tensors:
    scale[(WORDS // TILE,)](tensor, 3, TILE)
expected = torch.arange(WORDS, dtype=torch.int32) * 3
print(sum(torch.equal(tensor.cpu(), expected) for tensor in tensors), "right", flush=True)
sys.stdin.read()
