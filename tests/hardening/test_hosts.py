"""The library inside programs that are built otherwise, or that unload it."""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIBS = Path(os.environ.get("BUILD_DIR", ROOT / "build")) / ".libs"


def run(*command, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("DEVPOOL_")} | variables
    return subprocess.run(command, capture_output=True, text=True, check=False, env=env)


def build(output, *arguments, compiler="cc"):
    subprocess.run([compiler, "-g", f"-I{ROOT / 'include'}", *arguments, "-o", output], check=True)
    return output


@pytest.fixture(scope="module", params=["gcc", "clang"])
def misuse(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("misuse")
    (folder / "empty.c").write_text("int main(void) { return 0; }\n")
    try:
        build(folder / "empty", "-fsanitize=address", folder / "empty.c", compiler=request.param)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"{request.param} has no AddressSanitizer")
    flags = ["-fsanitize=address", f"-L{LIBS}", f"-Wl,-rpath,{LIBS}", "-ldevpool"]
    return build(folder / "misuse", HERE / "misuse.c", *flags, compiler=request.param)


@pytest.mark.parametrize(("device", "guard"), [("cpu", "off"), ("pinned", "off"), ("cpu", "on")])
def test_the_sanitizer_sees_pooled_blocks(misuse, device, guard):
    variables = {"DEVPOOL_GUARD": guard, "DEVPOOL_RUNTIME": "sim"}
    clean = run(misuse, device, "none", **variables)
    assert (clean.stderr, clean.returncode) == ("", 0)
    for mistake in ["overrun", "underrun", "after-free", "into-neighbour", "large-overrun"]:
        result = run(misuse, device, mistake, ASAN_OPTIONS="symbolize=0", **variables)
        assert "AddressSanitizer" in result.stderr, mistake
        assert "WRITE of size 1" in result.stderr, mistake


def test_compute_sanitizer_is_told_of_every_block(tmp_path):
    flags = re.search(r"^CUDA_CPPFLAGS =(.*)", (LIBS.parent / "Makefile").read_text(), re.M)[1]
    if not any(Path(word, "nvtx3/nvToolsExtMem.h").exists() for word in flags.split()):
        pytest.skip("this build has no NVTX with the memory interface")
    tool = build(tmp_path / "tool.so", "-shared", "-fPIC", *flags.split(), HERE / "nvtx_tool.c")
    chance, rows, live, sizes = random.Random(1), ["Action,Pointer,Size,Stream"], [], []
    for number in range(1, 400):
        sizes.append(chance.choice([1, 512, 1001, 1 << 20, 5_000_000]))
        live.append(f"{number:#x},{sizes[-1]},{chance.randrange(3)}")
        rows.append(f"allocate,{live[-1]}")
        while len(live) > chance.randrange(1, 40) * (number < 399):
            rows.append(f"free,{live.pop(chance.randrange(len(live)))}")
    (tmp_path / "trace.csv").write_text("\n".join(rows))
    replay = (LIBS.parent / "devpool", "replay", tmp_path / "trace.csv", "--device", "sim:0")

    assert not run(*replay, NVTX_INJECTION64_PATH=str(tool)).stderr, "as under a profiler"
    result = run(*replay, NVTX_INJECTION64_PATH=str(tool), NV_SANITIZER_INJECTION_PORT_BASE="1")
    assert result.returncode == 0, result.stderr
    heaps, regions, told = {}, {}, []
    for what, *numbers in map(str.split, result.stderr.splitlines()):
        start, *rest = (int(number, 0) for number in numbers)
        if what == "+heap":
            heaps[start] = rest[0]
        elif what == "-heap":
            size = heaps.pop(start)
            assert not any(start <= region < start + size for region in regions)
        elif what == "-region":
            del regions[start]
        else:
            size, heap = rest
            assert heap <= start and start + size + 256 <= heap + heaps[heap]
            assert all(a + n + 256 <= start or start + size + 256 <= a for a, n in regions.items())
            regions[start] = size
            told.append(size)
    assert told[: len(sizes)] == sizes
    assert not heaps and not regions


@pytest.mark.parametrize("linked", ["shared", "into a plug-in"])
def test_dlclose_leaves_the_library_and_its_blocks_in_place(tmp_path, linked):
    library = LIBS / "libdevpool.so"
    if linked != "shared":
        if not (LIBS / "libdevpool.a").exists():
            pytest.skip("there is no static library")
        wanted = ["-Wl,-u,devpool_default_pool", LIBS / "libdevpool.a", "-pthread", "-ldl"]
        library = build(tmp_path / "plugin.so", "-shared", *wanted)
    program = build(tmp_path / "unload", HERE / "unload.c", "-ldl")
    result = run(program, library, DEVPOOL_DIR=str(tmp_path), DEVPOOL_TRACE=f"{tmp_path}/t.csv")
    assert (result.stdout, result.stderr, result.returncode) == ("kept\n", "", 0)
    assert not list(tmp_path.glob("devpool.*"))
    [trace] = tmp_path.glob("t.*.csv")
    assert [row.split(",")[2] for row in trace.read_text().splitlines()[1:]] == ["allocate", "free"]
