"""An ordinary CuPy job, with cuBLAS and a stream of its own."""

import cupy
from rounds import BLOCKS, SIDE, WORDS, mixed, serve


def advance(index, number):
    block = blocks[index]
    block[:] = mixed(block, number)
    corner = block[: SIDE * SIDE]
    matrix = (corner & 3).astype("float32").reshape(SIDE, SIDE)
    corner += (matrix @ matrix).astype("int32").ravel()


with cupy.cuda.Stream(non_blocking=True):
    blocks = [cupy.arange(n, n + WORDS, dtype="int32") for n in range(BLOCKS)]
    serve(advance, blocks.__getitem__, cupy.asnumpy)
