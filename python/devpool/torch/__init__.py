"""devpool as PyTorch's CUDA allocator.

import devpool.torch
devpool.torch.install()    # before anything uses CUDA
"""

from __future__ import annotations

import ctypes
import os
import threading
from pathlib import Path

from devpool import _native
from devpool.torch import _children, _nccl, _sizes
from devpool.torch._build import AdapterError, Target, adapter

__all__ = ["AdapterError", "install", "is_installed"]

# Importing PyTorch may itself call install(), under `devpool run --torch`.
_lock = threading.RLock()
_installed = False


def is_installed() -> bool:
    """Whether devpool is this process's PyTorch allocator."""
    return _installed


def install(*, pinned: bool | None = None) -> None:
    """Makes devpool PyTorch's CUDA allocator. Later calls change nothing but to add `pinned`.

    With `pinned`, PyTorch's pinned host memory comes from devpool too. If it is None,
    DEVPOOL_TORCH_PINNED decides.

    The first call on a machine compiles a small adapter. CUDA is not started. Raises AdapterError
    if PyTorch has started CUDA already, or if the adapter cannot be built.
    """
    import torch

    if pinned is None:
        pinned = _children.is_on("DEVPOOL_TORCH_PINNED")
    with _lock:
        if not torch.version.cuda:
            raise AdapterError(f"devpool needs a CUDA build of PyTorch, not {torch.__version__}")
        target = Target(
            folder=Path(torch.__file__).parent,
            version=str(torch.__version__),
            git_version=torch.version.git_version,
            cuda=torch.version.cuda,
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )
        # Built first, so that a failure changes nothing.
        host = _load(target, "pinned") if pinned else None
        if not is_installed():
            _install_on_gpus(target, too_late=torch.cuda.is_initialized())
        if host:
            host.devpool_torch_install_pinned()


def _install_on_gpus(target: Target, too_late: bool) -> None:
    global _installed
    _nccl.check_settings()
    library = None if too_late else _load(target, "adapter")
    if library:
        library.devpool_torch_install.restype = ctypes.c_bool
    if not library or not library.devpool_torch_install():
        raise AdapterError(
            "PyTorch has started CUDA already. Call devpool.torch.install() before the first "
            "use of CUDA, in child processes too, or start with: devpool run --torch"
        )
    _installed = True
    _nccl.avoid_partial_registration(_nccl.version())
    _sizes.report_limits(library)
    _children.pass_on()


def _load(target: Target, part: str) -> ctypes.CDLL:
    path = adapter(target, _native.library_path, _native.include_dir, part)
    try:
        return ctypes.CDLL(str(path), mode=os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise AdapterError(f"{error}. Delete {path} to have it built again.") from error
