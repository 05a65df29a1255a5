"""Looks the symbols on the command line up in every way, and prints what each way gave as JSON."""

import ctypes
import json
import re
import sys
from pathlib import Path

VERSIONS = (2000, 3020, 4000, 7000, 10000, 10010, 11000, 11030, 11040, 12000, 12020, 12030, 12050)

driver = ctypes.CDLL("libcuda.so.1")
driver_version = ctypes.c_int()
driver.cuDriverGetVersion(ctypes.byref(driver_version))


def address(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def library_of(pointer):
    info = (ctypes.c_char_p * 4)()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(pointer), info)
    return Path(info[0].decode()).name.split(".")[0]


def look_up(get, name, version, flags):
    found = ctypes.c_void_p()
    result = get(name.encode(), ctypes.byref(found), version, ctypes.c_uint64(flags), None)
    return None if result else found.value


symbols = {address(driver[symbol]): symbol for symbol in sys.argv[1:] if hasattr(driver, symbol)}
names = sorted({re.sub(r"(_v\d)?(_ptsz)?$", "", symbol) for symbol in sys.argv[1:]})
ways = {"old": driver.cuGetProcAddress, "new": driver.cuGetProcAddress_v2}
for version in (11030, 12000):
    found = look_up(ways["new"], "cuGetProcAddress", version, 0)
    ways[f"found at {version}"] = ctypes.CFUNCTYPE(ctypes.c_int)(found)

answers = {
    f"{way} {name} {version} {flags}": symbols.get(look_up(get, name, version, flags))
    for way, get in ways.items()
    for name in ["", "cuNonsense", *names]
    for version in (*VERSIONS, driver_version.value)
    for flags in (0, 1, 2)
}
json.dump({"dlsym": {s: library_of(a) for a, s in symbols.items()}, "answers": answers}, sys.stdout)
