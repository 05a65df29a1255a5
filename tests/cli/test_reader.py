"""RMM's log, in the forms in which it arrives."""

import csv
import gzip
import io
import lzma
import random
import re
from collections.abc import Callable
from pathlib import Path

import pytest
from command import HEADER, Outcome, devpool, replay, row

LOG = (
    HEADER
    + row("allocate", 0xA000, 1000)
    + row("allocate", 0xB000, 20000, 0x7F10)
    + row("free", 0xA000, 1000)
    + row("allocate", 0xA000, 300)
    + row("free", 0xB000, 20000, 0x7F10)
)
FIGURES = {"events": 5, "peak_live_bytes": 21000, "stream_count": 2, "blocks_left_live": 1}


def figures(outcome: Outcome) -> dict[str, int]:
    return {key: outcome.json[key] for key in FIGURES}


def rewritten(change: Callable[[list[str]], list[str]], delimiter: str = ",") -> str:
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_ALL, delimiter=delimiter)
    writer.writerows(change(line.split(",")) for line in LOG.splitlines())
    return out.getvalue()


FORMS: dict[str, str | bytes] = {
    "plain": LOG,
    "no thread column": re.sub(r"(?m)^\w+,", "", LOG),
    "colon before microseconds": LOG.replace(".000001", ":000001"),
    "past midnight": LOG.replace("12:00:00", "23:59:59", 2).replace("12:00:00", "00:00:00"),
    "null stream as 0": LOG.replace(",0x0\n", ",0\n"),
    "legacy stream by name": LOG.replace(",0x0\n", ",0x1\n", 1),
    "gzip": gzip.compress(LOG.encode()),
    "gzip members": gzip.compress(LOG[:70].encode()) + gzip.compress(LOG[70:].encode()) + b"\0" * 9,
    "xz": lzma.compress(LOG.encode()),
    "xz streams": lzma.compress(LOG[:70].encode()) + lzma.compress(LOG[70:].encode()),
    "byte-order mark": "\ufeff" + LOG,
    "utf-16 le": ("\ufeff" + LOG).encode("utf-16-le"),
    "utf-16 be": ("\ufeffTrace \u20ac\n" + LOG).encode("utf-16-be"),
    "crlf": LOG.replace("\n", "\r\n"),
    "cr": LOG.replace("\n", "\r"),
    "no final newline": LOG.rstrip(),
    "semicolons": "sep=;\n" + LOG.replace(",", ";"),
    "tabs": LOG.replace(",", "\t"),
    "bars": LOG.replace(",", "|"),
    "padded": LOG.replace(",", " ,\u00a0"),
    "titles": 'Run 7, 27" rack\n\n' + LOG,
    "blank rows and comments": LOG.replace("\n", "\n\n,,,,,\n# note\n"),
    "a spreadsheet's error": LOG.replace("\n1,", "\n#N/A,", 1) + "#" + row("free", 0xA000, 300),
    "upper case": LOG.upper(),
    "header repeated": LOG.replace("0x7f10\n", "0x7f10\n" + HEADER),
    "float sizes": LOG.replace(",1000,", ",1000.0,"),
    "quoted and reversed": rewritten(lambda cells: cells[::-1]),
    "quoted tabs with an empty column": rewritten(lambda cells: ["", *cells], "\t"),
    "notes over two lines": rewritten(lambda cells: [*cells, "x,\ny" * (cells[0] == "1")]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_give_the_same_trace(form: str) -> None:
    outcome = replay(FORMS[form])
    assert figures(outcome) == FIGURES
    assert outcome.err == ""


def test_a_file_is_known_by_its_content_and_its_name_stays_text(tmp_path: Path) -> None:
    path = tmp_path / 'a"\x1b[2J\u00e9.gz'
    path.write_bytes(FORMS["xz"])
    outcome = devpool("replay", path, "--device", "cpu", "--json")
    assert figures(outcome) == FIGURES
    assert outcome.json["trace"] == str(path)
    assert "\x1b" not in devpool("replay", path, "--device", "cpu").out


def test_rows_that_cannot_be_replayed_are_counted() -> None:
    outcome = replay(
        LOG
        + "1,12:00:00.1,allocate failure,(nil),18446744073709551615,0\n"
        + row("allocate failure", 0, 1 << 40)
        + row("free", 0xB000, 20000)
        + row("allocate", 0xA000, 20900)
    )
    counted = [outcome.json[k] for k in ("failed_allocations", "unknown_frees", "missing_frees")]
    assert counted == [2, 1, 1]
    assert outcome.json["peak_live_bytes"] == 21000
    assert outcome.err.count("warning") == 3


def test_empty_blocks_and_null_pointers() -> None:
    null = "1,12:00:00.1,allocate,(nil),0,0\n1,12:00:00.1,free,(nil),0,0\n"
    outcome = replay(LOG + null + row("allocate", 0xC000, 0) + row("free", 0xC000, 0), "--verify")
    assert figures(outcome) == FIGURES | {"events": 9}
    assert outcome.err == ""


def test_the_per_thread_stream_is_one_for_each_thread() -> None:
    rows = [row("allocate", 0x1000 * (i + 1), 8, 2, thread=7 + i % 3) for i in range(6)]
    assert replay(HEADER + "".join(rows)).json["stream_count"] == 3


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("1,t,resize,0x1,8,0", "Action 'resize'"),
        ("1,t,allocate,0xg,8,0", "Pointer '0xg'"),
        ("1,t,allocate,0x10000000000000000,8,0", "64 bits"),
        ("1,t,allocate,0x1,-8,0", "Size '-8'"),
        ("1,t,allocate,0x1,1.000,0", "Size '1.000'"),
        ("1,t,allocate,0x1,1.2E+09,0", "Size '1.2E+09'"),
        ("1,t,allocate,0x1,18446744073709551616,0", "below 2^64"),
        ("1,t,allocate,0x1,9223372036854775807,0", "add up to"),
        ("1,t,allocate,0x1,,0", "Size is empty"),
        ("1,t,allocate,0x1,1,024,0", "7 fields"),
        ("1,t,allocate,0x1,8", "no Stream"),
        ("1,t,allocate,0x1,8,\x1b[2J", "Stream '?[2J'"),
        ('1,t,"allocate,0x1,8,0', "quote is never closed"),
        pytest.param("x" * (3 << 20), "longer than 1 MiB", id="long line"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(bad: str, cause: str, ending: str) -> None:
    # Enough blank lines that some line ending straddles two reads.
    log = LOG + "\n \n" * 100_000 + bad + "\n" + row("free", 0xA000, 300).rstrip()
    outcome = replay(log.replace("\n", ending), status=2)
    assert "line 200007: " in outcome.err
    assert cause in outcome.err
    assert outcome.out == ""


def damaged(data: bytes) -> bytes:
    return data[:-6] + bytes([data[-6] ^ 0xFF]) + data[-5:]


REFUSED: dict[str, str | bytes] = {
    "is empty": b"",
    "no successful allocation": HEADER,
    "debug log": "[ 42][12:00:00:1][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
    "is not an RMM log": LOG.removeprefix(HEADER),
    "no Size column": LOG.replace("Size", "Bytes"),
    "two Size columns": LOG.replace("Time", "Size"),
    "zstd": b"\x28\xb5\x2f\xfd\0\0",
    "devpool convert": b"\x80\x04\x95\0\0",
    "gzip data is damaged": damaged(gzip.compress(LOG.encode())),
    "xz data is damaged": damaged(lzma.compress(LOG.encode())),
    "line 7: Action 'resize'": LOG + "1,t,resize,0x1,8,0x0",
    "at most 65535 streams": HEADER + "".join(row("free", 0, 0, 16 + i) for i in range(65535)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_other_files_are_refused(cause: str) -> None:
    assert cause in replay(REFUSED[cause], status=2).err


@pytest.mark.parametrize("rest", ["1,12:0", "1,t,free,0xa000,30", "1,t,free,0xa000,300,0x", "\0\0"])
def test_a_last_row_cut_short_is_dropped_with_a_warning(rest: str) -> None:
    outcome = replay(LOG + rest)
    assert figures(outcome) == FIGURES
    assert outcome.json["truncated"]
    assert "cut short at line 7" in outcome.err


def random_log(events: int) -> tuple[str, list[int]]:
    """A log, and its peak of live bytes after each row."""
    chance = random.Random(1)
    live: dict[int, int] = {}
    rows, peaks, total = [], [0], 0
    for _ in range(events):
        pointer = chance.randrange(1, 3000) << 9
        if pointer in live:
            total -= live[pointer]
            rows.append(row("free", pointer, live.pop(pointer)))
        else:
            live[pointer] = chance.randrange(1, 1 << 16)
            total += live[pointer]
            rows.append(row("allocate", pointer, live[pointer]))
        peaks.append(max(peaks[-1], total))
    return HEADER + "".join(rows), peaks


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
def test_compressed_data_cut_short_gives_its_whole_rows(pack: Callable[[bytes], bytes]) -> None:
    log, peaks = random_log(30_000)
    data = pack(log.encode())
    whole = replay(data).json
    assert (whole["events"], whole["peak_live_bytes"]) == (30_000, peaks[-1])
    assert whole["unknown_frees"] == whole["missing_frees"] == 0

    outcome = replay(data[: len(data) // 2])
    events = outcome.json["events"]
    assert 10_000 < events < 20_000
    assert outcome.json["peak_live_bytes"] == peaks[events]
    assert f"cut short at line {events + 2}" in outcome.err
