"""devpool as PyTorch's CUDA allocator.

import devpool.torch
devpool.torch.install()    # before anything uses CUDA
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devpool import _native
from devpool.torch._build import AdapterError, Target, adapter

__all__ = ["AdapterError", "install", "is_installed"]

# Importing PyTorch may itself call install(), under `devpool run --torch`.
_lock = threading.RLock()
_stock_rebuild: Callable[..., Any] | None = None

_NCCL_REGISTERS_ALL = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)


def is_installed() -> bool:
    """Whether devpool is this process's PyTorch allocator."""
    return _stock_rebuild is not None


def install() -> None:
    """Makes devpool PyTorch's CUDA allocator. Later calls do nothing.

    The first call on a machine compiles a small adapter. CUDA is not started. Raises AdapterError
    if PyTorch has started CUDA already, or if the adapter cannot be built.
    """
    global _stock_rebuild
    import torch
    from torch.multiprocessing import reductions

    with _lock:
        if is_installed():
            return
        if not torch.version.cuda:
            raise AdapterError(f"devpool needs a CUDA build of PyTorch, not {torch.__version__}")
        for name in _NCCL_REGISTERS_ALL:
            if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
                raise AdapterError(
                    f"{name} cannot be used with devpool, which moves idle pages that NCCL would "
                    "keep registered. Unset it, and register a torch.cuda.MemPool instead."
                )
        target = Target(
            folder=Path(torch.__file__).parent,
            version=str(torch.__version__),
            git_version=torch.version.git_version,
            cuda=torch.version.cuda,
            cxx11_abi=torch.compiled_with_cxx11_abi(),
        )
        if torch.cuda.is_initialized() or not _load(target):
            raise AdapterError(
                "PyTorch has started CUDA already. Call devpool.torch.install() before the first "
                "use of CUDA, in child processes too, or start with: devpool run --torch"
            )
        _stock_rebuild = reductions.rebuild_cuda_tensor
        reductions.rebuild_cuda_tensor = _rebuild_cuda_tensor


def _load(target: Target) -> bool:
    path = adapter(target, _native.library_path, _native.include_dir)
    try:
        library = ctypes.CDLL(str(path), mode=os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise AdapterError(f"{error}. Delete {path} to have it built again.") from error
    library.devpool_torch_install.restype = ctypes.c_bool
    return bool(library.devpool_torch_install())


def _rebuild_cuda_tensor(*args: Any, **kwargs: Any) -> Any:
    """Named in the pickle of a shared tensor, so that its receiver gets the allocator too."""
    install()
    assert _stock_rebuild
    return _stock_rebuild(*args, **kwargs)
