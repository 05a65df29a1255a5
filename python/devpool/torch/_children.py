"""Gives a spawned child the allocator when it receives its first tensor from devpool.

A tensor's pickle stays as PyTorch writes it, since some receivers refuse any other name in it. So
the child is prepared as it starts.
"""

from __future__ import annotations

import functools
import importlib.util
import multiprocessing
import os
import sys
from typing import Any

import devpool.torch

_REDUCTIONS = "torch.multiprocessing.reductions"
_HANDLE_PREFIX = b"devpool1"  # as in sharing.cpp


def is_on(variable: str) -> bool:
    """The library reports a value that is neither on nor off."""
    return os.environ.get(variable, "").strip().lower() in ("on", "1", "true", "yes")


def pass_on() -> None:
    # `devpool run --torch` reaches children itself, also those that could not import the package.
    if not is_on("DEVPOOL_TORCH"):
        # Each new Process copies this, and is pickled with it ahead of its arguments.
        multiprocessing.current_process()._config["devpool"] = _Heir()  # type: ignore[attr-defined]


class _Heir:
    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare_child, ()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        """As an import finder, waits for PyTorch in a child that may never need it."""
        if name != _REDUCTIONS:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_watch(module: Any) -> None:
            run(module)
            _watch(module)

        spec.loader.exec_module = run_and_watch
        return spec


@functools.cache
def _prepare_child() -> _Heir:
    heir = _Heir()
    if _REDUCTIONS in sys.modules:
        _watch(sys.modules[_REDUCTIONS])
    else:
        sys.meta_path.insert(0, heir)
    return heir


def _watch(reductions: Any) -> None:
    rebuild = reductions.rebuild_cuda_tensor

    @functools.wraps(rebuild)
    def install_and_rebuild(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        if any(isinstance(one, bytes) and one.startswith(_HANDLE_PREFIX) for one in given):
            devpool.torch.install()
        return rebuild(*args, **kwargs)

    reductions.rebuild_cuda_tensor = install_and_rebuild
