"""Makes PyTorch give the limit as the card's size, so that frameworks size themselves for it."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from devpool import _native


def report_limits(adapter: ctypes.CDLL) -> None:
    """These two go past the allocator, which answers torch.accelerator's call itself."""
    import torch

    cudart: Any = sys.modules.get("torch._C._cudart")
    if not cudart:  # a build with no bindings for CUDA's runtime
        return
    properties: Any = torch.cuda._CudaDeviceProperties
    card_memory, card_total = cudart.cudaMemGetInfo, properties.total_memory.fget

    def restrict(device: int, free: int, total: int) -> tuple[int, int]:
        sizes = ctypes.c_size_t(free), ctypes.c_size_t(total)
        _native.check(adapter.devpool_torch_restrict(device, *map(ctypes.byref, sizes)))
        return sizes[0].value, sizes[1].value

    def memory_info(device: int) -> tuple[int, int]:
        return restrict(device, *card_memory(device))

    def total_memory(self: Any) -> int:
        if not torch.cuda.is_initialized():  # in a forked child, which may not call CUDA
            return int(card_total(self))
        # PyTorch keeps one of these for each card, and they do not know their number.
        cards = range(torch.cuda.device_count())
        device = next((i for i in cards if torch.cuda.get_device_properties(i) is self), -1)
        return restrict(device, 0, card_total(self))[1]

    cudart.cudaMemGetInfo = memory_info
    properties.total_memory = property(total_memory)
