"""Devices, and their default pools."""

import functools
import itertools
import os
from ctypes import c_void_p
from dataclasses import dataclass, fields
from typing import Any

from . import _native
from ._errors import InvalidError, NoDeviceError
from ._native import check, device_name, library
from ._sizes import to_bytes


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    uuid: str
    total_bytes: int


@dataclass(frozen=True)
class Stats:
    """The figures of one pool. <devpool/pool.h> describes each."""

    live_bytes: int
    peak_live_bytes: int
    reserved_bytes: int
    peak_reserved_bytes: int
    limit_bytes: int
    free_bytes: int
    largest_free_bytes: int
    stranded_bytes: int
    pending_bytes: int
    live_blocks: int
    allocations: int
    hits: int
    hit_rate: float
    failures: int
    driver_calls: int
    page_moves: int
    events: int
    device_events: int
    stream_waits: int
    host_waits: int
    asleep_bytes: int = 0
    host_bytes: int = 0
    host_copy_bytes: int = 0
    overflow_bytes: int = 0
    peak_overflow_bytes: int = 0


@dataclass(frozen=True)
class TagStats:
    live_bytes: int
    peak_live_bytes: int
    live_blocks: int


def members(kind: Any, struct: _native.Sized) -> dict[str, Any]:
    """What the struct has for each field of a dataclass."""
    values = {field.name: getattr(struct, field.name) for field in fields(kind)}
    return {k: v.decode(errors="replace") if isinstance(v, bytes) else v for k, v in values.items()}


def devices() -> list[Device]:
    """cpu, pinned, the GPUs, the simulated cards and registered devices. Makes no CUDA context."""
    found: list[Device] = []
    info = _native.DeviceInfo()
    while (status := library.devpool_device_at(len(found), info)) != NoDeviceError.status:
        check(status)
        found.append(Device(**members(Device, info)))
    return found


def total_bytes(scope: str) -> int:
    """The size of the device or devices that a scope covers."""
    name = scope.strip().lower().removeprefix("group/").replace("cuda", "gpu")
    pattern = {"host": "cpu", "gpu": "gpu:0", "sim": "sim:0"}.get(name, name.replace(":all", ":"))
    sizes = [
        device.total_bytes
        for device in devices()
        if device.name == pattern or (pattern.endswith(":") and device.name.startswith(pattern))
    ]
    if not sizes:
        raise NoDeviceError(f"there is no device in {scope!r} to take a percentage of")
    return sum(sizes)


def pool_of(device: str | None) -> int:
    pool = c_void_p()
    check(library.devpool_default_pool(device_name(device), pool))
    return pool.value or 0


@functools.cache
def card_names() -> tuple[str, ...]:
    """The cards that frameworks know by number: the GPUs, unless DEVPOOL_RUNTIME is sim."""
    kind = "sim:" if "sim" in os.environ.get("DEVPOOL_RUNTIME", "").lower() else "gpu:"
    names = tuple(device.name for device in devices() if device.name.startswith(kind))
    if not names:
        pool_of(None)  # raises, with the reason
    return names


def current_device() -> str:
    """The name of the current GPU, which is what a device of None means."""
    if len(card_names()) == 1:
        return card_names()[0]
    queue = c_void_p()
    check(library.devpool_queue_active(None, queue))
    name: str = library.devpool_queue_device(queue).decode()
    return name


def stats(device: str | None = None) -> Stats:
    """The figures of a device's default pool, which all adapters share."""
    figures = _native.PoolStats()
    check(library.devpool_pool_get_stats(pool_of(device), figures))
    return Stats(**members(Stats, figures))


def tag_stats(device: str | None = None) -> dict[str, TagStats]:
    """What each tag holds, or has held, in a device's default pool."""
    pool, figures, found = pool_of(device), _native.TagStats(), {}
    for index in itertools.count():
        status = library.devpool_pool_get_tag_stats(pool, index, figures)
        if status == InvalidError.status:
            break
        check(status)
        if figures.peak_live_bytes:
            tag = figures.tag.decode(errors="surrogateescape")
            found[tag] = TagStats(**members(TagStats, figures))
    return found


def reset_peaks(device: str | None = None) -> None:
    """Sets the pool's peaks to its present figures."""
    check(library.devpool_pool_reset_peaks(pool_of(device)))


def trim(device: str | None = None, keep: int | str = 0) -> None:
    """Gives idle memory back until the pool holds at most `keep`, or only what is in use.

    With nothing to keep, the host copies that were kept for the next sleep go too.
    """
    size = to_bytes(keep, lambda: total_bytes(device or current_device()))
    check(library.devpool_pool_trim(pool_of(device), size))
