"""What the redirect header does to the sources that it is compiled into. No GPU is needed."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
FORCED = ("-include", "devpool/cuda_redirect.h")
PER_THREAD = "CUDA_API_PER_THREAD_DEFAULT_STREAM"
ALLOCATES = """
#include <cuda_runtime.h>
#define CHECK(call) if (call) return 1
int use(void **p) { CHECK(cudaMallocAsync(p, 1, 0)); return cudaFreeAsync(*p, 0); }
"""
COPIES = """
#include <cuda_runtime.h>
int use(void *p) { return cudaMemcpy(p, p, 1, cudaMemcpyDefault); }
"""


def configured(name):
    words = shlex.split(re.search(rf"^{name} =(.*)", (BUILD / "Makefile").read_text(), re.M)[1])
    return words or pytest.skip(f"this build has no {name}")


@pytest.fixture
def compile_source(tmp_path):
    """Gives the compiler's messages, and the bytes that it made or None."""

    def run(name, text, *flags):
        source, made = tmp_path / name, tmp_path / "made"
        source.write_text(text)
        if source.suffix == ".cu":
            compiler = configured("NVCC")
        else:
            compiler = configured("CC" if source.suffix == ".c" else "CXX")
            compiler += [*configured("CUDA_CPPFLAGS"), "-Wall", "-Wextra", "-pedantic", "-Werror"]
        command = [*compiler, "-I", ROOT / "include", *flags, source, "-o", made]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr, None if done.returncode else made.read_bytes()

    return run


@pytest.mark.parametrize(
    ("name", "macro", "value", "body"),
    [
        ("a.c", PER_THREAD, "", ALLOCATES),
        ("a.cpp", PER_THREAD, "1", COPIES),
        ("a.c", "_GNU_SOURCE", "", ALLOCATES),
        ("a.c", "_XOPEN_SOURCE", "700", ALLOCATES),
        ("a.c", "_POSIX_C_SOURCE", "200809L", COPIES),
        ("a.c", "_DEFAULT_SOURCE", "1", ALLOCATES),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_a_macro_that_comes_too_late_is_an_error_and_the_advice_works(
    compile_source, name, macro, value, body
):
    first_line = f"#define {macro} {value}\n"
    flags = ("-c", "-std=c11" if name == "a.c" else "-std=c++11")
    assert compile_source(name, body, *flags, *FORCED)[0] == ""
    messages, made = compile_source(name, first_line + body, *flags, *FORCED)
    assert not made and f"{macro} is defined after" in messages and f"-D{macro}=" in messages

    advised = compile_source(name, first_line + body, *flags, *FORCED, f"-D{macro}={value}")
    included = compile_source(name, f"{first_line}#include <{FORCED[1]}>\n{body}", *flags)
    for messages, made in (advised, included):
        assert messages == ""
        assert bool(re.search(rb"cuda\w+_pt(sz|ds)", made)) == (macro == PER_THREAD)


def test_a_kernel_has_one_name_on_the_host_and_on_the_card(compile_source):
    source = """
    template <cudaError_t (*)(void *)> __global__ void kernel() {
        int *own;
        if (cudaMalloc(&own, 4) == cudaSuccess) cudaFree(own);
    }
    void launch() { kernel<&cudaFree><<<1, 1>>>(); }
    """
    messages, ptx = compile_source("a.cu", source, *FORCED, "-rdc=true", "-ptx")
    assert messages == "" and b"__cudaCDP2Malloc" in ptx
    name = re.search(rb"\.entry (\w+)", ptx)[1]
    host = compile_source("a.cu", source, *FORCED, "-rdc=true", "-cuda")[1]
    assert b"devpool_cudaFree" in name and name in host
