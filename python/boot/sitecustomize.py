"""Makes devpool PyTorch's allocator as soon as a script imports PyTorch.

`devpool run --torch` puts this folder first in PYTHONPATH, which child processes inherit. Every
Python process under it runs this file, so it imports little and suits old interpreters too.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def _import_devpool() -> None:
    """The script's interpreter need not have the package: this file usually comes with one."""
    from pathlib import Path

    if "devpool" in sys.modules:
        return
    spec = importlib.util.find_spec("devpool")
    if spec and spec.origin:  # not just a folder of that name
        return
    for folder in Path(__file__).resolve().parents:
        if (folder / "devpool/torch/__init__.py").exists():
            spec = importlib.machinery.PathFinder.find_spec("devpool", [str(folder)])
            if spec and spec.loader:
                sys.modules["devpool"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["devpool"])
                return
    # Not an ImportError, which many scripts take to mean that there is no PyTorch.
    raise RuntimeError(
        f"devpool run --torch needs devpool's Python package; install it for {sys.executable}"
    )


class _TorchFinder:
    """Finds PyTorch as the other finders do, and follows its import with the allocator's."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _TorchFinder))
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.loader and spec.origin:
            run = spec.loader.exec_module

            def run_and_install(module: ModuleType) -> None:
                run(module)
                if module.__name__ == "torch":  # a loader may serve other modules too
                    _import_devpool()
                    importlib.import_module("devpool.torch").install()

            spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
        return spec


def _run_hidden_sitecustomize() -> None:
    """Python loads only the first file of this name, and the system or the user may have one."""
    rest = [folder for folder in sys.path if not __file__.startswith(folder.rstrip("/") + "/site")]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec and spec.loader and spec.origin != __file__:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("DEVPOOL_TORCH", "").strip().lower() in ("on", "1", "true", "yes"):
    sys.meta_path.insert(0, _TorchFinder())
_run_hidden_sitecustomize()
