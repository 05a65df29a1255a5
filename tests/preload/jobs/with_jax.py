"""An ordinary JAX script: a compiled function, and then all it can get."""

import jax
import numpy

BLOCK = 64 << 20


@jax.jit
def square(matrix):
    return (matrix @ matrix).mean()


def work():
    return float(square(numpy.random.default_rng(0).random((256, 256), dtype="float32")))


def block():
    return jax.numpy.zeros(BLOCK, dtype="uint8").block_until_ready()


def fill():
    blocks = []
    try:
        while len(blocks) < 24:
            blocks.append(block())
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        assert "RESOURCE_EXHAUSTED" in str(error)
    return blocks


# JAX allows itself three quarters of the card that it sees.
size = round(jax.devices("gpu")[0].memory_stats()["bytes_limit"] / 0.75 / BLOCK) * BLOCK
print("size", size)
print("total", size)
print("result", work())
block()
input(f"started {work()}\n")
blocks = fill()
input(f"full {len(blocks) * BLOCK}\n")
del blocks
print("result_after", work())
