"""Sizes as people write them, read by the code that reads the library's variables."""

import operator
from collections.abc import Callable
from ctypes import c_double, c_size_t

from ._errors import InvalidError
from ._native import SIZE_MAX, glue, text


def to_bytes(size: int | str, total: Callable[[], int] | None = None) -> int:
    """`total` gives what a percentage is of."""
    if not isinstance(size, str):
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"a size is an integer, or text such as '8G' or '50%', not {size!r}")
        # ctypes would wrap it round.
        if not 0 <= operator.index(size) <= SIZE_MAX:
            raise InvalidError(
                f"{size} is not a size: it is {'too large' if size > 0 else 'negative'}"
            )
        return operator.index(size)
    count, percent = c_size_t(), c_double()
    if problem := glue.dp_python_parse_size(text(size, "a size"), count, percent):
        raise InvalidError(f"{size!r} is not a size: {problem.decode()}")
    if not percent.value:
        return count.value
    if total is None:
        raise InvalidError(f"{size!r} is not a size: a percentage means nothing here")
    return max(1, int(total() * percent.value / 100))
