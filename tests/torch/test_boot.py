"""Building the adapter and getting it into a script, with a mock PyTorch and a mock compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))

TORCH = """
import os, types
__version__ = os.environ.get("MOCK_VERSION", "2.11.0")
version = types.SimpleNamespace(cuda=os.environ.get("MOCK_CUDA", "13.0"), git_version="0")
cuda = types.SimpleNamespace(is_initialized=lambda: False)
compiled_with_cxx11_abi = lambda: True
"""
COMPILER = """#!/bin/sh
echo built >>"$0.calls"
[ -z "$MOCK_ERROR" ] || { echo "a.cpp:1: error: $MOCK_ERROR" >&2; exit 1; }
while [ "$1" != -o ]; do shift; done
sleep 0.3
echo '_Bool devpool_torch_install(void) { return 1; }' | cc -shared -fPIC -xc - -o "$2"
"""
CHECK = "import sys, torch; print(sys.modules['devpool.torch'].is_installed())"


@pytest.fixture
def start(tmp_path):
    files = {
        "site/torch/__init__.py": TORCH,
        "site/torch/multiprocessing/reductions.py": "def rebuild_cuda_tensor(): ...",
        "site/nvidia/cu13/include/cuda_runtime_api.h": "",
        "site/nvidia/cu13/include/crt/host_defines.h": "",
        "cxx": COMPILER,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "cxx").chmod(0o755)

    def start(script=CHECK, **variables):
        mocks = {
            "PYTHONPATH": f"{ROOT / 'python/boot'}:{tmp_path / 'site'}",
            "CXX": str(tmp_path / "cxx"),
            "DEVPOOL_CACHE_DIR": str(tmp_path / "a cache"),
            "DEVPOOL_TORCH": "on",
            "DEVPOOL_LOG": "error",
            "BUILD_DIR": str(BUILD),
        }
        return subprocess.Popen(
            [sys.executable, "-c", script],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | mocks | variables,
        )

    return start


def output(process, status=0):
    text = process.communicate()[0]
    assert process.returncode == status, text
    return text.strip()


def test_processes_that_start_together_build_once(start, tmp_path):
    assert [output(process) for process in [start() for _ in range(4)]] == ["True"] * 4
    assert output(start(CXX="absent")) == "True"
    assert (tmp_path / "cxx.calls").read_text() == "built\n"
    assert output(start(MOCK_VERSION="2.12.0+cu130")) == "True"
    assert (tmp_path / "cxx.calls").read_text() == "built\n" * 2


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CXX": "absent++"}, "CXX names absent++, which was not found"),
        ({"CXX": "", "PATH": ""}, "needs a C++20 compiler"),
        ({"MOCK_ERROR": "no such member"}, "a.cpp:1: error: no such member"),
        ({"MOCK_CUDA": ""}, "needs a CUDA build of PyTorch"),
        ({"MOCK_VERSION": "2.4.1"}, "needs PyTorch 2.9 or newer, and this is 2.4.1"),
        ({"DEVPOOL_CACHE_DIR": "/dev/null/cache"}, "Set DEVPOOL_CACHE_DIR"),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}, "cannot be used with devpool"),
    ],
)
def test_what_stands_in_the_way_is_named(start, variables, words):
    script = "try:\n import torch\nexcept ImportError:\n pass"
    assert words in output(start(script, **variables), status=1)
    assert output(start()) == "True"


def test_only_the_first_build_says_that_it_is_compiling(start):
    assert "compiling the adapter for PyTorch 2.11.0" in output(start(DEVPOOL_LOG=""))
    assert output(start(DEVPOOL_LOG="")) == "True"


def test_one_command_builds_it_ahead_of_time(start, tmp_path):
    script = "import runpy; runpy.run_module('devpool.torch', run_name='__main__')"
    plain = {"PYTHONPATH": f"{ROOT / 'python'}:{tmp_path / 'site'}", "DEVPOOL_TORCH": "off"}
    failure = output(start(script, CXX="absent", **plain), status=1)
    assert "CXX names absent" in failure and "Traceback" not in failure
    assert output(start(script, **plain)).endswith(str(tmp_path / "a cache"))
    assert output(start(CXX="absent")) == "True"


def test_an_explicit_call_works_under_the_hook(start, tmp_path):
    script = "import devpool.torch as d; d.install(); d.install(); print(d.is_installed())"
    folders = f"{ROOT / 'python'}:{ROOT / 'python/boot'}:{tmp_path / 'site'}"
    assert output(start(script, PYTHONPATH=folders)) == "True"


def test_looking_for_pytorch_does_not_use_the_hook_up(start):
    assert output(start(f"import importlib.util as u; u.find_spec('torch'); {CHECK}")) == "True"


def test_other_scripts_are_left_alone(start, tmp_path):
    (tmp_path / "site/sitecustomize.py").write_text("theirs = 1")
    script = "import sys, sitecustomize; print(sitecustomize.theirs, 'devpool' in sys.modules)"
    assert output(start(script)) == "1 False"
    assert output(start(f"import torch; {script}", DEVPOOL_TORCH="off")) == "1 False"
