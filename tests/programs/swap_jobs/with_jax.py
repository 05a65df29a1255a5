"""An ordinary JAX job."""

import functools

import jax
import numpy
from rounds import BLOCKS, SIDE, WORDS, mixed, serve


@jax.jit
def first(n):
    return jax.numpy.arange(WORDS, dtype="int32") + n


@functools.partial(jax.jit, donate_argnums=0)
def changed(block, salt):
    block = mixed(block, salt)
    corner = block[: SIDE * SIDE]
    matrix = (corner & 3).astype("float32").reshape(SIDE, SIDE)
    return jax.lax.dynamic_update_slice(
        block, corner + (matrix @ matrix).astype("int32").ravel(), (0,)
    )


def advance(index, number):
    blocks[index] = changed(blocks[index], number)


assert jax.default_backend() == "gpu"
blocks = [first(n) for n in range(BLOCKS)]
serve(advance, blocks.__getitem__, numpy.asarray)
