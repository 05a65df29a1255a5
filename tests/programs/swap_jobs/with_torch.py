"""Usage: with_torch.py [compiled]

An ordinary PyTorch job with cuBLAS. "compiled" adds torch.compile, its graphs, and a plain graph.
"""

import sys

import torch
from rounds import BLOCKS, SIDE, WORDS, mixed, serve

torch.set_num_threads(1)
blocks = [torch.arange(n, n + WORDS, dtype=torch.int32, device="cuda") for n in range(BLOCKS)]
salt = torch.zeros(1, dtype=torch.int32, device="cuda")


def square(words):
    matrix = (words & 3).float().view(SIDE, SIDE)
    return (matrix @ matrix).int().flatten()


def mix(block):
    block.copy_(mixed(block, salt))


def stir():
    blocks[0].add_(blocks[-1])


if sys.argv[1:] == ["compiled"]:
    square, mix = torch.compile(square, mode="reduce-overhead"), torch.compile(mix)
    stir()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        stir()
    stir = graph.replay


@torch.no_grad()
def advance(index, number):
    salt.copy_(torch.tensor([number], dtype=torch.int32))
    mix(blocks[index])
    corner = blocks[index][: SIDE * SIDE]
    corner += square(corner)
    stir()


serve(advance, lambda index: blocks[index].view(torch.int64), lambda tensor: tensor.cpu().numpy())
