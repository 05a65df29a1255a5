"""Keeps NCCL from registering memory in ways that do not suit pages."""

from __future__ import annotations

import ctypes
import os
import warnings

from devpool.torch._build import AdapterError

_REGISTERS_ALL = (
    "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)
_FIRST_FOR_PAGES = 22803  # as ncclGetVersion writes 2.28.3


def check_settings() -> None:
    for name in _REGISTERS_ALL:
        if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true"):
            raise AdapterError(
                f"{name} cannot be used with devpool, which moves idle pages that NCCL would "
                "keep registered. Unset it, and register a torch.cuda.MemPool instead."
            )


def version() -> int:
    """Of the NCCL that PyTorch has loaded, which need not be the one it was built with."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(number))
    except OSError:  # linked into PyTorch, so of unknown age
        return 0
    return number.value


def avoid_partial_registration(nccl_version: int) -> None:
    """An older NCCL registers only the first page of a tensor in a captured collective."""
    if nccl_version >= _FIRST_FOR_PAGES:
        return
    if os.environ.get("NCCL_GRAPH_REGISTER", "").strip() not in ("", "0"):
        warnings.warn(
            "devpool has set NCCL_GRAPH_REGISTER=0, since NCCL before 2.28.3 would register only "
            "the first page of a tensor. Upgrade NCCL to use that setting.",
            stacklevel=3,
        )
    os.environ["NCCL_GRAPH_REGISTER"] = "0"
