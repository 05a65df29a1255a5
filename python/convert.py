"""Turns a PyTorch memory snapshot into a trace.

`devpool convert` carries this file, and runs it in a process of its own with the arguments INPUT
OUTPUT DEVICE OOM JSON. It needs only the standard library.
"""

from __future__ import annotations

import contextlib
import gc
import gzip
import io
import json
import lzma
import os
import pickle
import resource
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

MIB = 1 << 20
MOST_BYTES = 4096 * MIB
EXIT_USAGE, EXIT_FAULT = 2, 3
# No card has this address.
FAILED_ADDRESS = 0xFFFF_FFFF_FFFF_FE00
# Frees that only completed are no history: the job asked for them before the recording.
HISTORY = ("alloc", "oom", "free_requested")
HOW_TO_SAVE = "save one with torch.cuda.memory._dump_snapshot()"


class BadInputError(Exception):
    pass


class Row(NamedTuple):
    action: str
    address: int
    size: int
    stream: int
    time_us: int = 0


class PlainUnpickler(pickle.Unpickler):
    """A pickle can call only what it has looked up by name, and this one can look nothing up."""

    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = ascii(f"{module}.{name}"[:100])
        raise BadInputError(
            f"it is not plain data: it names {wanted}, which was not run; {HOW_TO_SAVE}"
        )


def check_start(start: bytes) -> None:
    if not start:
        raise BadInputError("it is empty")
    if start.startswith(b"PK"):
        raise BadInputError(f"it is a zip file, as torch.save writes; {HOW_TO_SAVE}")
    # Protocols 0 and 1 have no mark, but a dictionary or a list starts in one of these ways.
    if not start.startswith((b"\x80", b"(d", b"(l", b"}", b"]")):
        raise BadInputError(f"it is not a pickle, so not a PyTorch memory snapshot; {HOW_TO_SAVE}")


def read_bytes(path: str) -> bytearray:
    too_large = BadInputError(f"it is larger than {MOST_BYTES >> 30} GiB: record fewer max_entries")
    data = bytearray()
    with open(0 if path == "-" else path, "rb") as raw:  # noqa: PTH123
        if os.fstat(raw.fileno()).st_size > MOST_BYTES:
            raise too_large
        file: Any = raw
        if raw.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=raw)
        elif raw.peek(5).startswith(b"\xfd7zXZ"):
            file = lzma.LZMAFile(raw)  # noqa: SIM115
        try:
            data += file.read(16)
            check_start(bytes(data))
            while chunk := file.read(MIB):
                data += chunk
                if len(data) > MOST_BYTES:
                    raise too_large
        except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
            raise BadInputError(f"its compressed data is damaged or cut short ({error})") from None
    return data


def bound_resources(size: int) -> None:
    """A few bytes of pickle can ask for any amount of memory or time."""
    for kind, most in (
        (resource.RLIMIT_AS, 1024 * MIB + 64 * size),
        (resource.RLIMIT_CPU, int(time.process_time()) + 5 + size // MIB),
        (resource.RLIMIT_CORE, 0),
    ):
        soft, hard = resource.getrlimit(kind)
        if soft == resource.RLIM_INFINITY or soft > most:
            resource.setrlimit(kind, (most, hard))


def unpickle(data: bytearray) -> dict[str, Any]:
    try:
        snapshot = PlainUnpickler(io.BytesIO(data)).load()
    except BadInputError:
        raise
    except MemoryError:
        raise BadInputError("it is damaged, or there is too little memory to read it") from None
    except Exception as error:
        raise BadInputError(f"the pickle is damaged or cut short ({str(error)[:100]!a})") from None
    if isinstance(snapshot, list):  # torch.cuda.memory_snapshot()
        return {"segments": snapshot}
    if not isinstance(snapshot, dict) or not {"segments", "device_traces"} & snapshot.keys():
        raise BadInputError(f"the pickle is not a PyTorch memory snapshot; {HOW_TO_SAVE}")
    return snapshot


def items(value: Any, kind: type, what: str) -> list[Any]:
    if not isinstance(value, (list, tuple)) or not all(isinstance(item, kind) for item in value):
        raise BadInputError(f"{what} is not a list of {kind.__name__}s, as a snapshot has it")
    return list(value)


def number(record: dict[str, Any], key: str, what: str, default: int | None = None) -> int:
    value = record.get(key, default)
    # PyTorch writes addresses and streams as signed numbers.
    least = 0 if key.endswith("size") or key == "device" else -(2**63)
    if type(value) is not int or not least <= value < 2**64:
        raise BadInputError(f"{what} has no '{key}' that is a whole number in range")
    return value % 2**64


def mentions(events: list[Any], actions: tuple[str, ...]) -> bool:
    """What is no event counts too, so that it is reported when the GPU's trace is read."""
    return any(not isinstance(event, dict) or event.get("action") in actions for event in events)


def choose_device(traces: list[Any], segments: list[Any], wanted: int | None) -> int:
    holding = {number(segment, "device", "a segment", 0) for segment in segments}
    # PyTorch leaves a marker of the snapshot itself on GPUs that the job never used.
    recorded = {device for device, events in enumerate(traces) if mentions(events, HISTORY)}
    holding |= {gpu for gpu, events in enumerate(traces) if mentions(events, ("free_completed",))}
    if not holding | recorded:
        raise BadInputError("it holds no allocation: was it saved before any tensor was made?")
    known = sorted(holding | recorded if wanted is not None else recorded or holding)
    if wanted in known or (wanted is None and len(known) == 1):
        return known[0] if wanted is None else wanted
    raise BadInputError(f"it has GPU {', '.join(map(str, known[:64]))}: choose with --device")


def live_blocks(segments: list[Any], device: int) -> Iterator[Row]:
    """What was allocated when the snapshot was taken."""
    for index, segment in enumerate(segments):
        what = f"segment {index}"
        if number(segment, "device", what, 0) != device:
            continue
        address, stream = number(segment, "address", what), number(segment, "stream", what, 0)
        what = f"a block of {what}"
        for block in items(segment.get("blocks"), dict, f"segment {index}'s 'blocks'"):
            address, size = number(block, "address", what, address), number(block, "size", what)
            if block.get("state") == "active_allocated":
                yield Row("allocate", address, number(block, "requested_size", what, size), stream)
            address += size


class Conversion:
    """PyTorch keeps only its latest events. Blocks from before them are allocated at the start."""

    def __init__(self, events: list[dict[str, Any]], oom: str) -> None:
        self.earlier: list[Row] = []
        self.rows: list[Row] = []
        self.live: set[int] = set()
        self.seen: set[int] = set()
        self.retried: list[int] = []
        actions = [event.get("action") for event in events]
        failures = [index for index, action in enumerate(actions) if action == "oom"]
        self.failures = len(failures)
        retry = set({"all": failures, "last": failures[-1:], "none": []}[oom])
        # Either kind of free can be left out of a recording.
        free = "free_requested" if "free_requested" in actions else "free_completed"
        for index, (action, event) in enumerate(zip(actions, events)):  # noqa: B905
            if action not in ("alloc", "oom", free):
                continue
            what = f"event {index}"
            row = Row(
                "free" if action == free else "allocate",
                FAILED_ADDRESS if action == "oom" else number(event, "addr", what),
                number(event, "size", what),
                number(event, "stream", what, 0),
                number(event, "time_us", what, 0),
            )
            if action != "oom":
                self.add(row)
            elif index in retry:
                self.retried.append(row.size)
                self.rows += [row, row._replace(action="free")]
            else:
                self.rows.append(row._replace(action="allocate failure", address=0))

    def add(self, row: Row) -> None:
        if row.action == "allocate":
            self.live.add(row.address)
        elif row.address in self.seen:
            self.live.discard(row.address)
        else:
            self.earlier.append(row._replace(action="allocate"))
        self.seen.add(row.address)
        self.rows.append(row)

    def finish(self, blocks: Iterator[Row]) -> list[Row]:
        for block in blocks:
            if block.address not in self.live:
                (self.rows if block.address in self.seen else self.earlier).append(block)
                self.live.add(block.address)
        start = self.rows[0].time_us if self.rows else 0
        earlier = sorted(self.earlier, key=lambda row: row.address)
        return [row._replace(time_us=start) for row in earlier] + self.rows


def lines_of(rows: list[Row]) -> Iterator[str]:
    yield "Thread,Time,Action,Pointer,Size,Stream\n"
    for row in rows:
        seconds, micro = divmod(row.time_us, 1_000_000)
        clock = f"{seconds // 3600 % 24:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{micro:06}"
        yield f"0,{clock},{row.action},{row.address:#x},{row.size},{row.stream:#x}\n"


def write(path: str, lines: Iterator[str]) -> None:
    """A file is replaced only once it is whole."""
    target = Path(path)
    if path == "-" or (target.exists() and not target.is_file()):
        with open(1 if path == "-" else path, "w") as file:  # noqa: PTH123
            file.writelines(lines)
        return
    target = target.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".devpool-") as folder:
        with Path(folder, "trace").open("w") as file:
            file.writelines(lines)
        Path(folder, "trace").replace(target)


def say(text: str) -> None:
    print("devpool:", "".join(c if c.isprintable() else "?" for c in text), file=sys.stderr)


def convert(source: str, wanted: int | None, oom: str) -> tuple[list[Row], dict[str, Any]]:
    data = read_bytes(source)
    bound_resources(len(data))
    snapshot = unpickle(data)
    traces = items(snapshot.get("device_traces", []), list, "'device_traces'")
    segments = items(snapshot.get("segments", []), dict, "'segments'")
    device = choose_device(traces, segments, wanted)
    events = items(traces[device] if device < len(traces) else [], dict, f"GPU {device}'s trace")
    conversion = Conversion(events, oom)
    has_history = mentions(events, HISTORY)
    rows = conversion.finish(live_blocks(segments, device))
    if not any(row.action == "allocate" for row in rows):
        raise BadInputError(f"it holds no allocation on GPU {device}")
    if not has_history:
        say(
            "warning: the snapshot has no history, so the trace has only its last state, not its "
            "peak; call torch.cuda.memory._record_memory_history() at the start of the job"
        )
    if conversion.retried:
        say(
            f"PyTorch was refused {conversion.failures} request(s); the trace asks again for "
            f"{len(conversion.retried)}, the last of {conversion.retried[-1]} bytes (see --oom)"
        )
    return rows, {
        "format_version": 1,
        "device": device,
        "events": len(rows),
        "earlier_blocks": len(conversion.earlier),
        "failed_allocations": conversion.failures,
        "retried_allocations": len(conversion.retried),
    }


def main(source: str, output: str, device: str, oom: str, as_json: str) -> int:
    gc.disable()  # there are no cycles to find, among millions of objects
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        if "-" not in (source, output) and Path(source).samefile(output):
            say("--output names the snapshot itself")
            return EXIT_USAGE
    try:
        rows, summary = convert(source, int(device) if device else None, oom)
    except (BadInputError, OSError) as error:
        name = "standard input" if source == "-" else source
        say(f"cannot convert {name}: {getattr(error, 'strerror', None) or error}")
        return EXIT_USAGE
    except MemoryError:
        say("there is too little memory to convert the snapshot")
        return EXIT_FAULT
    try:
        write(output, lines_of(rows))
    except OSError as error:
        say(f"cannot write {output}: {error.strerror}")
        return EXIT_FAULT
    if as_json:
        print(json.dumps(summary))
    elif output != "-":
        say(
            f"wrote {summary['events']} events of GPU {summary['device']} to {output}; "
            f"{summary['earlier_blocks']} blocks are from before the recording"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
