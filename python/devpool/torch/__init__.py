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


def install() -> None:
    """Makes devpool PyTorch's CUDA allocator. Later calls do nothing.

    The first call on a machine compiles a small adapter. CUDA is not started. Raises AdapterError
    if PyTorch has started CUDA already, or if the adapter cannot be built.
    """
    global _installed
    import torch

    with _lock:
        if is_installed():
            return
        if not torch.version.cuda:
            raise AdapterError(f"devpool needs a CUDA build of PyTorch, not {torch.__version__}")
        _nccl.check_settings()
        target = Target(
            folder=Path(torch.__file__).parent,
            version=str(torch.__version__),
            git_version=torch.version.git_version,
            cuda=torch.version.cuda,
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )
        library = None if torch.cuda.is_initialized() else _load(target)
        if not library or not library.devpool_torch_install():
            raise AdapterError(
                "PyTorch has started CUDA already. Call devpool.torch.install() before the first "
                "use of CUDA, in child processes too, or start with: devpool run --torch"
            )
        _installed = True
        _nccl.avoid_partial_registration(_nccl.version())
        _sizes.report_limits(library)
        _children.pass_on()


def _load(target: Target) -> ctypes.CDLL:
    path = adapter(target, _native.library_path, _native.include_dir)
    try:
        library = ctypes.CDLL(str(path), mode=os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise AdapterError(f"{error}. Delete {path} to have it built again.") from error
    library.devpool_torch_install.restype = ctypes.c_bool
    return library
