"""`devpool plan`. Plans are checked here again, pair by pair."""

import csv
import gzip
import io
import itertools
import lzma
import random
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "cli"))
from command import EXAMPLE_TRACE, HEADER, ROOT, devpool, row

SHARED = ROOT.parent / "shared"
CORPUS = ROOT / "tests/hardening/fuzz/corpus/plan"
COLUMNS = "id,lower,upper,size\n"
SIMPLE = COLUMNS + "a,0,3,4096\nb,3,9,4096\nc,0,9,1024\n"
# At most 4 bytes are alive at once, but the lowest plan has 5.
KNOT = (CORPUS / "knot").read_text()


def rows_of(text):
    rows = csv.DictReader(io.StringIO(text))
    return [{k: v if k == "id" else int(v) for k, v in r.items()} for r in rows]


def height_of(text):
    rows = rows_of(text)
    for a, b in itertools.combinations(rows, 2):
        if a["lower"] < b["upper"] and b["lower"] < a["upper"]:
            low, high = sorted((a, b), key=lambda r: r["offset"])
            assert low["offset"] + low["size"] <= high["offset"]
    assert all(r["offset"] % r.get("alignment", 1) == 0 for r in rows)
    return max(r["offset"] + r["size"] for r in rows)


def plan(text, *args, status=0):
    return devpool("plan", "-", *args, stdin=text, status=status)


def written(text, *args):
    return plan(text, "--output", "-", *args).out


def test_the_plan_is_the_problem_with_an_offset_column(tmp_path):
    (tmp_path / "in.csv").write_text(KNOT)
    outcome = devpool("plan", tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_text()
    assert [line.rsplit(",", 1)[0] for line in text.splitlines()] == KNOT.splitlines()
    assert text.startswith("id,lower,upper,size,offset\n") and height_of(text) == 5
    assert "optimal" in outcome.out and outcome.err == ""


def test_time_does_not_run_out_where_no_search_was_made():
    assert "the heuristic's, with no search" in plan(KNOT, "--time-limit", 0).out
    missed = plan(KNOT, "--time-limit", 0, "--capacity", 4, status=1)
    assert "give --time-limit to search" in missed.err
    assert "time ran out" not in missed.out + missed.err


@pytest.mark.parametrize(
    ("args", "status", "outcome", "bound"),
    [
        ("", 0, "optimal", 5),
        ("--capacity 1K", 0, "fits", 4),
        ("--capacity 4", 1, "impossible", 5),
        ("--capacity 3 --time-limit 0", 1, "impossible", 4),
        ("--capacity 4 --time-limit 0", 1, "timed_out", 4),
        ("--time-limit 0", 0, "timed_out", 4),
    ],
)
def test_outcomes(args, status, outcome, bound, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("old")
    result = plan(KNOT, "--json", "--output", out, *args.split(), status=status).json
    assert (result["outcome"], result["lower_bound_bytes"]) == (outcome, bound)
    assert result["format_version"] == 1 and result["buffers"] == 8
    if status:
        assert out.read_text() == "old"
    else:
        assert height_of(out.read_text()) == result["height_bytes"]


def test_a_huge_problem_is_searched_only_on_request():
    text = KNOT + "".join(f"{i},{i + 9},{i + 10},1\n" for i in range(50_000))
    outcome = plan(text, "--json")
    assert outcome.json["outcome"] == "timed_out" and "--time-limit" in outcome.err
    assert plan(text, "--json", "--time-limit", "1h").json["outcome"] == "optimal"


def test_alignments_are_kept_and_written():
    text = written("id,lower,upper,size,alignment\na,0,2,5,8\nb,1,3,3,\n", "--alignment", "6")
    assert [r["alignment"] for r in rows_of(text)] == [8, 6] and height_of(text) == 9


@pytest.mark.parametrize(
    "text",
    [
        SIMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SIMPLE.replace(",", "\t").encode("utf-16"),
        "Buffers: start, end and size\n\n"
        + SIMPLE.replace(",", " ; ").replace("id", "ID")
        + ";;\n",
        SIMPLE.replace("4096", "4 KiB").replace("1024", "1024.0").rstrip(),
        'size,hint,"upper",lower,id\n4096,-1,3,0,"a"\n4096,0,9,3,b\n1024,7,9,0,c\n',
        "buffer_id,start,end,size\na,0,2,4096\nb,3,8,4096\nc,0,8,1024\n",
        "buffer,begin,upper,size\n" + SIMPLE.removeprefix(COLUMNS),
        gzip.compress(SIMPLE.encode()),
        lzma.compress(SIMPLE.encode()),
    ],
    ids=itertools.count(),
)
def test_other_forms_give_the_same_plan(text):
    assert written(text) == written(SIMPLE)


@pytest.mark.parametrize("kind", ["trace", "packed trace", "problem"])
def test_a_long_input_from_a_pipe_is_read_whole(kind, tmp_path):
    data = EXAMPLE_TRACE.read_bytes()
    if kind == "trace":
        data = lzma.decompress(data)
    if kind == "problem":
        data = (COLUMNS + "".join(f"{i},{i},{i + 2},64\n" for i in range(20_000))).encode()
    (tmp_path / "input").write_bytes(data)
    args = ("--time-limit", 0, "--output", "-")
    saved = devpool("plan", tmp_path / "input", *args).out
    assert saved.count("\n") > 20_000
    for path in ("-", "/dev/stdin"):
        assert devpool("plan", path, *args, stdin=data).out == saved


def test_ids_come_back_as_they_were():
    ids = ["a,b", 'say "x"', "#1", "\u20ac <b>", "007", "7"]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([name, 0, 1, 1] for name in ids)
    first = written(COLUMNS + text.getvalue())
    assert [r["id"] for r in rows_of(first)] == ids and written(first) == first


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b,4,5,1", "duplicate id 'b', first on line 3"),
        ("d,9,3,1", "the lifetime is reversed: it goes from 9 to 3"),
        (f"d,0,1,{2**64}", f"size '{2**64}' overflows"),
        (f"d,0,1,{2**63 - 1}", f"size '{2**63 - 1}' overflows"),
        (f"d,0,1,{2**62}", "the sizes overflow"),
        ("d,0,1,4096P", "the sizes overflow"),
        ("d,0,1,-4", "size '-4' is negative"),
        ("d,0,1,1.000", "size '1.000' is not a number of bytes"),
        ("d,0,1,1E+06", "size '1E+06' is not a number of bytes"),
        ("d,0,1,50%", "size '50%' is not a number of bytes"),
        ("d,0,1,1,024", "the row has 5 fields"),
        ("d,0,1", "the row has 3 of"),
        ("d,0,,1", "upper is empty"),
        (f"d,0,{2**63},1", f"upper '{2**63}' is not a whole number"),
        ("d,0.5,1,1", "lower '0.5' is not a whole number"),
        (",0,1,1", "id is empty"),
        ("\x1b[2J,0,1,1", "id '?[2J' holds a control character"),
        ("x" * 1025 + ",0,1,1", "id 'xxx"),
    ],
    ids=lambda value: value[:20].encode("unicode_escape").decode(),
)
def test_a_bad_row_is_reported_with_its_line(line, cause):
    assert f"line 6: {cause}" in plan(f"{SIMPLE}\n{line}\ne,0,1,1\n", status=2).err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("id,lower,size\n", "line 1: the header has no upper column"),
        ("id,start,end\n", "line 1: the header has no size column"),
        ("hello\n", "is not a trace or a list of buffers"),
        ("[info] ----- RMM LOG BEGIN -----\n", "RMM's debug log"),
        (gzip.compress(KNOT.encode())[:-9], "cut short"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_names_its_cause(text, cause):
    assert cause in plan(text, status=2).err


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("id,lower,upper,size,gaps\na,0,9,4,2-3\n", "gaps are not used"),
        ("id,lower,upper,size,offset\na,0,9,4,64\n", "offsets are not kept"),
        (COLUMNS + "#7,0,9,4\na,0,9,4\n", "line 2 is taken as a comment"),
        (COLUMNS + "a,0,9,2\nTotal,0,9,2\n", "line 3 looks like a total"),
    ],
)
def test_what_may_be_misread_gets_a_warning(text, warning):
    outcome = plan(text, "--json")
    assert warning in outcome.err and outcome.json["height_bytes"] == 4


def test_a_problem_may_be_empty():
    assert written(COLUMNS) == "id,lower,upper,size,offset\n"
    assert plan(COLUMNS + "a,1,1,9\nb,0,5,0\n", "--json").json["height_bytes"] == 0


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--capacity lots", "--capacity 'lots'"),
        ("--capacity 50%", "no device"),
        ("--time-limit soon", "--time-limit 'soon'"),
        ("--json --output -", "standard output"),
        ("--check --output x", "makes no plan"),
        ("--check", "line 2: there is no offset"),
        ("--output IN", "replace the input"),
        ("--report IN", "replace the input"),
        ("--output IN.x --report IN.x", "the same file"),
    ],
)
def test_bad_usage_names_its_cause(args, cause, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text(SIMPLE)
    assert cause in devpool("plan", path, *args.replace("IN", str(path)).split(), status=2).err
    assert path.read_text() == SIMPLE


@pytest.mark.parametrize(
    ("offset", "fault", "words"),
    [
        (8, None, ""),
        (4, "overlap", "line 3: 'b' overlaps 'a' of line 2 at time 1"),
        (9, "misaligned", "line 3: 'b' is at 9, which is not a multiple of 4"),
        (12, "too_high", "line 3: 'b' ends at 20"),
    ],
)
def test_any_plan_can_be_checked(offset, fault, words):
    text = f"id,lower,upper,size,alignment,offset\na,0,2,8,1,0\nb,1,3,8,4,{offset}\n"
    outcome = plan(text, "--check", "--capacity", 16, "--json", status=1 if fault else 0)
    assert (outcome.json["valid"], outcome.json["fault"]) == (not fault, fault)
    assert words in outcome.err


def test_a_trace_gives_a_buffer_for_each_allocation():
    calls = [("allocate", 1, 300), ("allocate", 2, 40), ("free", 1, 300), ("allocate", 1, 9)]
    text = written(HEADER + "".join(row(*call) for call in calls))
    lives = [(r["id"], r["lower"], r["upper"], r["size"], r["alignment"]) for r in rows_of(text)]
    assert lives == [("0", 0, 2, 300, 256), ("1", 1, 4, 40, 256), ("2", 3, 4, 9, 256)]
    assert height_of(text) == 552
    assert "several streams" in plan(HEADER + row(*calls[0]) + row(*calls[1], stream=7)).err


@pytest.mark.parametrize("trace", [EXAMPLE_TRACE, SHARED / "traces/vit_static.csv.xz"], ids=str)
def test_the_heuristic_is_close_to_a_real_trace_s_peak(trace, tmp_path):
    if not trace.exists():
        pytest.skip(f"{trace} is not there")
    out = tmp_path / "out.csv"
    result = devpool("plan", trace, "--time-limit", 0, "--json", "--output", out).json
    peak = devpool("replay", trace, "--device", "sim:0", "--json").json["peak_live_bytes"]
    assert peak <= result["lower_bound_bytes"] <= result["height_bytes"] <= 1.05 * peak
    assert devpool("plan", out, "--check", "--json").json["height_bytes"] == result["height_bytes"]


@pytest.mark.parametrize("mirrored", [False, True])
def test_the_challenging_problems_fit(mirrored):
    paths = sorted(SHARED.glob("plans/*.1048576.csv"))
    if not paths:
        pytest.skip("MiniMalloc's problems are not there")
    for path in paths:
        text = path.read_text()
        if mirrored:
            lines = [f"{r['id']},{-r['upper']},{-r['lower']},{r['size']}\n" for r in rows_of(text)]
            random.Random(1).shuffle(lines)
            text = COLUMNS + "".join(lines)
        assert height_of(written(text, "--capacity", "1M")) <= 1 << 20
