"""What the jobs share. Each answers the line "round" or "dump" with a digest.

A round changes every word of the job's blocks, each from its last value, so a lost write shows in
all later digests. The arithmetic is exact, so the kernels that a library chooses do not matter.
"""

import hashlib
import sys
import time

BLOCKS, WORDS, SIDE = 12, 16 << 20, 1024


def mixed(block, salt):
    return block * 1664525 + (block >> 7) + salt


def serve(advance, block, to_numpy):
    """`advance(index, salt)` changes one block, and `block(index)` gives it."""

    def digest(arrays):
        summed = hashlib.sha256()
        for array in arrays:
            summed.update(to_numpy(array).tobytes())
        return summed.hexdigest()

    def one_round(number):
        for index in range(BLOCKS):
            advance(index, number)
            time.sleep(0.002)  # so that turns end in the middle of a round
        return digest(block(index).reshape(SIDE, -1).sum(1) for index in range(BLOCKS))

    one_round(0)
    print("ready", flush=True)
    for number, line in enumerate(sys.stdin, 1):
        dump = line.strip() == "dump"
        print(digest(map(block, range(BLOCKS))) if dump else one_round(number), flush=True)
