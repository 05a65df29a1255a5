"""torch_memory_saver's interface, over devpool's regions.

from devpool.torch_memory_saver import torch_memory_saver    # before anything uses CUDA

Importing this makes devpool PyTorch's allocator.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from . import _sleep
from ._errors import UnsupportedError
from ._pools import trim
from .torch import install

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]


@dataclass
class _Part:
    """A region. A tag needs several if only some of its tensors are kept, or are paused."""

    name: str
    tag: str
    is_kept: bool
    is_paused: bool = False


_parts: list[_Part] = []


def _part_for(tag: str, is_kept: bool) -> _Part:
    of_tag = [part for part in _parts if part.tag == tag]
    for part in of_tag:
        if part.is_kept == is_kept and not part.is_paused:
            return part
    return _Part(f"{tag}#{len(of_tag) + 1}" if of_tag else tag, tag, is_kept)


class TorchMemorySaver:
    enabled = True
    hook_mode = "preload"  # either is accepted, and neither is needed

    def __init__(self) -> None:
        self.retain_cpu_backup = os.environ.get("TMS_RETAIN_CPU_BACKUP", "").lower() in (
            "1",
            "true",
        )

    @contextlib.contextmanager
    def region(
        self,
        tag: str = "default",
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        if enable_disk_backup:
            raise UnsupportedError("devpool has no backup on disk: use enable_cpu_backup")
        if cpu_backup_backend and not enable_cpu_backup:
            raise ValueError("cpu_backup_backend needs enable_cpu_backup")
        part = _part_for(tag, bool(enable_cpu_backup))
        with _sleep.region(part.name):
            if part not in _parts:  # only now is there a region to pause
                _parts.append(part)
            yield

    @contextlib.contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = "default",
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        with (
            torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode),
            self.region(tag, enable_cpu_backup, cpu_backup_backend=cpu_backup_backend),
        ):
            yield

    def disable(self) -> contextlib.AbstractContextManager[None]:
        return _sleep.region(None)

    def pause(self, tag: str | None = None) -> None:
        for part in _parts:
            if tag in (None, part.tag):
                _sleep.sleep(part.name, discard=not part.is_kept)
                part.is_paused = True

    def resume(self, tag: str | None = None) -> None:
        has_copies = False
        for part in _parts:
            if tag in (None, part.tag):
                has_copies |= _sleep.wake(part.name).host_copy_bytes > 0
                part.is_paused = False
        if has_copies and not self.retain_cpu_backup:
            trim("pinned")


def configure_subprocess() -> contextlib.AbstractContextManager[None]:
    """A child process needs nothing preloaded."""
    return contextlib.nullcontext()


install()
torch_memory_saver = TorchMemorySaver()
