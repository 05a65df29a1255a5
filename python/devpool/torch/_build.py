"""Compiles the adapter against the installed PyTorch, once for each version of either."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"
OLDEST_RELEASE = 209
# Each is a source file and a library: the GPU's allocator, and the one for pinned host memory.
_LINKED = {"adapter": ["-lc10", "-lc10_cuda"], "pinned": ["-lc10", "-lc10_cuda", "-ltorch_cpu"]}


class AdapterError(RuntimeError):
    """devpool cannot be made PyTorch's allocator."""


@dataclass(frozen=True)
class Target:
    """The PyTorch to build against."""

    folder: Path
    version: str
    git_version: str
    cuda: str
    cxx11_abi: bool

    @property
    def release(self) -> int:
        major, minor = re.findall(r"\d+", self.version)[:2]
        return int(major) * 100 + int(minor)


def cache_folder() -> Path:
    chosen = os.environ.get("DEVPOOL_CACHE_DIR", "").strip()
    if chosen and chosen.lower() != "none":
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "devpool"


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    missing = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    raise AdapterError(
        f"devpool needs a C++20 compiler once, to build its PyTorch adapter, and {missing}. "
        "Install one (Debian and Ubuntu: apt-get install g++) or set CXX, or point "
        "DEVPOOL_CACHE_DIR at a copy of the adapter that was built elsewhere for this PyTorch."
    )


def _cuda_headers(target: Target) -> list[Path]:
    """NVIDIA's wheels match PyTorch, so they come first. They leave crt/ to the others."""
    site = target.folder.parent
    nvcc = shutil.which("nvcc")
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    toolkits += [str(Path(nvcc).resolve().parents[1]) if nvcc else None, "/usr/local/cuda"]
    places = [
        site / f"nvidia/cu{target.cuda.split('.')[0]}/include",
        site / "nvidia/cuda_runtime/include",
        site / "nvidia/cuda_nvcc/include",
        *(Path(toolkit) / "include" for toolkit in toolkits if toolkit),
        site / "triton/backends/nvidia/include",
        *Path(os.environ.get("CONDA_PREFIX", "/usr")).glob("targets/*/include"),
        Path("/usr/include"),
    ]
    found = []
    for header in ("cuda_runtime_api.h", "crt/host_defines.h"):
        place = next((place for place in places if (place / header).exists()), None)
        if not place:
            raise AdapterError(
                f"CUDA's {header} was not found, and devpool's PyTorch adapter needs it. Set "
                "CUDA_HOME, or run: pip install nvidia-cuda-runtime nvidia-cuda-crt"
            )
        found.append(place)
    # Naming /usr/include would break the order of #include_next.
    return [place for place in found if place != Path("/usr/include")]


def _loaded_cudart() -> list[str]:
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    return re.findall(r"(/.*/libcudart[^/\n]*\.so[.\d]*)$", maps, re.MULTILINE)[:1]


def _flags(target: Target) -> list[str]:
    return [
        *["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"],
        f"-DPYTORCH_RELEASE={target.release}",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(target.cxx11_abi)}",
    ]


def _announce(target: Target, output: Path) -> None:
    """Without this, `import torch` would seem to hang."""
    if sys.stderr and os.environ.get("DEVPOOL_LOG", "").strip().lower() not in ("off", "error"):
        print(
            f"devpool: compiling the adapter for PyTorch {target.version} into {output.parent}. "
            "This happens once; `python -m devpool.torch` does it ahead of time.",
            file=sys.stderr,
            flush=True,
        )


def _compile(target: Target, library: Path, include_dir: Path, part: str, output: Path) -> None:
    partial = output.with_suffix(".partial")
    command = [*_compiler(), *_flags(target), f"-I{include_dir}"]
    for folder in (target.folder / "include", *_cuda_headers(target)):
        command += ["-isystem", str(folder)]
    # No run path: all of these are loaded before the adapter, so it can be copied elsewhere.
    command += [str(SOURCES / f"{part}.cpp"), "-o", str(partial), f"-L{target.folder / 'lib'}"]
    command += [*_LINKED[part], str(library), *_loaded_cudart()]
    _announce(target, output)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        log = output.with_suffix(".log")
        log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
        first = next((line for line in result.stderr.splitlines() if "error" in line), "")
        raise AdapterError(
            f"devpool's adapter does not compile against PyTorch {target.version}; "
            f"the compiler's output is in {log}\n{first}"
        )
    partial.replace(output)


def adapter(target: Target, library: Path, include_dir: Path, part: str = "adapter") -> Path:
    """The adapter's shared library. Of processes that start together, one builds and all wait."""
    if target.release < OLDEST_RELEASE:
        raise AdapterError(f"devpool needs PyTorch 2.9 or newer, and this is {target.version}")
    digest = hashlib.sha256(repr((target.git_version, platform.machine(), _flags(target))).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    ending = ".so" if part == "adapter" else f"-{part}.so"
    output = cache_folder() / f"torch-{target.version}-{digest.hexdigest()[:16]}{ending}"
    if output.exists():
        return output
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                _compile(target, library, include_dir, part, output)
    except OSError as error:
        raise AdapterError(
            f"devpool's PyTorch adapter cannot be built in {output.parent} ({error}). "
            "Set DEVPOOL_CACHE_DIR to a folder that you can write to."
        ) from error
    return output
