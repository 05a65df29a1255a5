"""Publishes the statistics in its argument as a devpool process would, until its input ends.

It stands for a process of another version, or in a state that passes too quickly to be seen. It
obeys no order.
"""

import fcntl
import json
import os
import struct
import sys
import time

STATS_AT = 512


def checksum(data):
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value


name = f"{os.environ['DEVPOOL_DIR']}/devpool.u{os.geteuid()}.process.{os.getpid()}.00000000"
file = os.open(name, os.O_RDWR | os.O_CREAT, 0o600)
fcntl.lockf(file, fcntl.LOCK_EX, 1)
stats = {"heard": 1 << 20, "time_ms": int(1000 * time.time()), "pools": []}
text = json.dumps(stats | json.loads(sys.argv[1])).encode()
os.pwrite(file, struct.pack("QQ", len(text), checksum(text)) + text, STATS_AT)
print(0, flush=True)
sys.stdin.read()
