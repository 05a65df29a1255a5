"""Limits. A scope is a device, "host", "gpu:all", or one of those after "group/"."""

import functools
from dataclasses import dataclass

from . import _native
from ._native import check, library, text
from ._pools import card_names, current_device, members, total_bytes
from ._sizes import to_bytes


@dataclass(frozen=True)
class Limit:
    """`limit_bytes` is 0 for none. <devpool/limit.h> describes the rest."""

    limit_bytes: int
    held_bytes: int
    peak_held_bytes: int
    charged_bytes: int
    context_bytes: int


def get_limit(scope: str | None = None) -> Limit:
    """A scope's limit, and what is held against it. None is the current GPU."""
    info = _native.LimitInfo()
    name = current_device() if scope is None else scope
    check(library.devpool_limit_get(text(name, "a scope"), info))
    return Limit(**members(Limit, info))


def set_limit(size: int | str | None, scope: str | None = None) -> None:
    """Sets a limit in bytes, or as "8G" or "50%"; None and 0 remove it.

    With no scope, each GPU gets this limit. Pools that hold more are trimmed, and then refuse to
    grow. Live blocks stay.
    """
    for name in card_names() if scope is None else [scope]:
        encoded = text(name, "a scope")
        count = 0 if size is None else to_bytes(size, functools.partial(total_bytes, name))
        check(library.devpool_limit_set(encoded, count))
