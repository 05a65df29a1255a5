"""Every way of finding a driver's function leads to its hook, and no other look-up changes."""

import ctypes
import json
import platform
import re
import shutil
import sys

import pytest
from shimmed import (
    DEVPOOL,
    HERE,
    PROGRAMS,
    ROOT,
    SHIM,
    STAND_IN,
    needs_plain_shim,
    needs_shim,
    on_stand_in,
    run,
)

pytestmark = [needs_shim, needs_plain_shim]


def exported():
    return re.findall(r" T (\w+)", run("nm", "-D", "--defined-only", SHIM).stdout)


def python(program, **variables):
    program = f"from ctypes import *\n{program}"
    return run(DEVPOOL, "run", sys.executable, "-c", program, **variables)


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2)
    except (OSError, AttributeError):
        return False


def test_little_else_is_exported():
    others = {symbol for symbol in exported() if not symbol.startswith(("cu", "nvml"))}
    assert others == {"dlsym", "devpool_preload_dlsym", "__asan_default_options"}


@pytest.mark.parametrize("driver", ["stand-in", "real"])
def test_each_form_gets_the_hook_for_what_the_driver_would_give(driver):
    """A real driver answers look-ups even where it has no card."""
    if driver == "real" and not has_driver():
        pytest.skip("there is no CUDA driver")
    variables = on_stand_in() if driver == "stand-in" else {}
    symbols = [symbol for symbol in exported() if symbol.startswith("cu")]
    command = (sys.executable, HERE / "lookups.py", *symbols)
    alone = json.loads(run(*command, **variables).stdout)
    hooked = json.loads(run(DEVPOOL, "run", *command, **variables).stdout)

    assert set(alone["dlsym"].values()) == {"libcuda"}
    assert hooked["dlsym"] == dict.fromkeys(alone["dlsym"], "libdevpool")
    assert driver == "real" or set(alone["dlsym"]) == set(symbols)
    assert set(hooked["answers"].values()) == {None, *alone["dlsym"]}
    # The stand-in, unlike a driver, also answers for versions that came before a function.
    for question, answer in hooked["answers"].items():
        early = driver == "stand-in" and int(question.split()[-2]) < 13000 and answer is None
        assert early or answer == alone["answers"][question], question
    assert hooked["answers"]["old cuMemAllocAsync 12000 2"] == "cuMemAllocAsync_ptsz"
    assert hooked["answers"]["new cuDevicePrimaryCtxReset 7000 0"] == "cuDevicePrimaryCtxReset"
    assert hooked["answers"]["new cuMemAlloc 2000 0"] is None


def test_a_newer_driver_is_followed_as_far_as_its_functions_are_known():
    done = python(
        """
driver, found = CDLL("libcuda.so.1"), c_void_p()
for name in ("cuMemFree", "cuMemAlloc"):
    driver.cuGetProcAddress_v2(name.encode(), byref(found), 99000, c_uint64(0), None)
    print(found.value == cast(driver[name + "_v2"], c_void_p).value)
""",
        **on_stand_in(),
    )
    assert done.stdout.split() == ["True", "False"]
    assert "cuMemAlloc has a new form in CUDA 99.0" in done.stderr
    assert "cuMemFree" not in done.stderr


@pytest.mark.parametrize("link", ["static", "shared"])
def test_cudart_fills_its_table_with_the_hooks(link):
    program = PROGRAMS / f"runtime-{link}"
    if not program.exists():
        pytest.skip("there is no nvcc")
    variables = on_stand_in(STAND_IN_REPORT="1")
    *alone, error_alone = run(program, status=1, **variables).stdout.splitlines()
    *table, error = run(DEVPOOL, "run", program, status=1, **variables).stdout.splitlines()
    assert error == error_alone and len(table) == len(alone) > 100
    hooked = {re.sub(r"(_v\d)?(_ptsz)?$", "", symbol) for symbol in exported()}
    rows = [row.split() for row in table if row.startswith("cu")]
    assert ["cuMemAlloc", "libdevpool.so.0"] in rows
    for name, library in rows:
        assert library == ("libdevpool.so.0" if name in hooked else "libcuda.so.1"), name


def test_dlsym_still_knows_who_asks():
    load = f"first, second = (CDLL(f'{STAND_IN}/lib{{n}}.so', MODE) for n in ('first', 'second'))\n"
    ask = "print(*(library.position_found(c_void_p(HANDLE)) for library in (first, second)))"
    rtld_next = (load + ask).replace("MODE", "RTLD_GLOBAL").replace("HANDLE", "-1")
    rtld_default = (load + ask).replace("MODE", "RTLD_LOCAL").replace("HANDLE", "0")
    preloads = f"{SHIM}:{STAND_IN}/libfirst.so:{STAND_IN}/libsecond.so"
    assert python(rtld_next, LD_PRELOAD=preloads).stdout.split() == ["2", "0"]
    assert python(rtld_default).stdout.split() == ["1", "2"]


def test_without_a_driver_there_is_nothing_to_find():
    done = python("""
for library in (CDLL(None), CDLL("libc.so.6")):
    for name in ("cuMemAlloc_v2", "cuGetProcAddress", "nvmlDeviceGetMemoryInfo"):
        try:
            print(library[name])
        except AttributeError as error:
            assert f"undefined symbol: {name}" in str(error)
print("libcuda" in open("/proc/self/maps").read())
""")
    assert (done.stdout, done.stderr) == ("False\n", "")


def test_a_driver_in_the_global_scope_is_hooked_there():
    program = """
driver, context, size = CDLL("libcuda.so.1", RTLD_GLOBAL), c_void_p(), c_size_t()
print(CDLL(None).cuDeviceTotalMem_v2(byref(size), 0), driver.cuInit(0))
print(CDLL(None).cuDeviceTotalMem_v2(byref(size), 0), size.value >> 20)
"""
    done = python(program, **on_stand_in(DEVPOOL_GPU_LIMIT="1G"))
    assert done.stdout.split() == ["3", "0", "0", "1024"]


OTHER_LIBRARY = "void *devpool_preload_hook(void) { return 0; }"
PROGRAM = """
#include <dlfcn.h>
#include <stdio.h>
int position_found(void *);
int main(void)
{
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    printf("%d %d %d", position_found(RTLD_NEXT), dlsym(libc, "printf") == (void *)printf,
           !dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"));
}
"""


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_jump_holds_on_both_processors(machine, level, tmp_path):
    native = machine == platform.machine()
    cc = "cc" if native else f"{machine}-linux-gnu-gcc"
    if not native and not (shutil.which(cc) and shutil.which(f"qemu-{machine}")):
        pytest.skip(f"{cc} or qemu-{machine} is not installed")

    def build(output, *arguments, source=""):
        flags = ("-D_GNU_SOURCE", "-fPIC", f"-I{ROOT}/lib", f"-I{ROOT}/include", level)
        run(cc, *flags, "-o", tmp_path / output, "-xc", "-", "-xnone", *arguments, stdin=source)

    build("shim.so", "-shared", ROOT / "lib/preload/shim.c", source=OTHER_LIBRARY)
    build("first.so", "-shared", "-DPOSITION=1", HERE / "next.c")
    build("second.so", "-shared", HERE / "next.c")
    libraries = [tmp_path / name for name in ("shim.so", "first.so", "second.so")]
    build("program", "-Wl,--no-as-needed", *libraries, "-ldl", source=PROGRAM)
    emulator = () if native else (f"qemu-{machine}", "-L", f"/usr/{machine}-linux-gnu")
    assert run(*emulator, tmp_path / "program").stdout == "2 1 1"
