"""Tags and snapshots."""

import contextlib
import os
from collections.abc import Iterator

from ._native import check, library, text


@contextlib.contextmanager
def tag(name: str) -> Iterator[None]:
    """Tags all that this thread allocates in the block. The innermost tag wins."""
    check(library.devpool_tag_push(text(name, "a tag")))
    try:
        yield
    finally:
        check(library.devpool_tag_pop())


def snapshot(path: str | os.PathLike[str]) -> None:
    """Writes the blocks of every pool as JSON, for `devpool leaks` and `devpool report`."""
    check(library.devpool_snapshot_write(text(os.fsdecode(path), "a path")))
