"""An ordinary CuPy script: cuBLAS, a kernel compiled on the spot, and then all it can get."""

import cupy
import numpy

BLOCK = 64 << 20


def work():
    matrix = cupy.asarray(numpy.random.default_rng(0).random((512, 512), dtype="float32"))
    return float((matrix @ matrix)[3, 4] + 1)


def fill():
    blocks = []
    try:
        while len(blocks) < 24:
            blocks.append(cupy.empty(BLOCK, dtype="uint8"))
    except cupy.cuda.memory.OutOfMemoryError:
        pass
    return blocks


print("size", cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"])
print("total", cupy.cuda.runtime.memGetInfo()[1])
print("result", work())
input(f"started {work()}\n")
blocks = fill()
input(f"full {len(blocks) * BLOCK}\n")
del blocks
print("result_after", work())
