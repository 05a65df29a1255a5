"""PyTorch's memory snapshots, laid out as torch.cuda.memory._snapshot documents them."""

import gzip
import json
import lzma
import os
import pickle
import random

import pytest
from processes import MIB, command

BASE = 0x7F00_0000_0000


def event(action, offset=None, size=MIB, stream=0):
    place = {"device_free": 1} if offset is None else {"addr": BASE + offset * MIB}
    frames = [{"filename": "train.py", "line": 1, "name": "step"}]
    return {"action": action, "size": size, "stream": stream, "frames": frames} | place


def segment(*blocks, device=0):
    """Each block is a state, and a size in MiB."""
    listed = [{"state": s, "size": n * MIB, "requested_size": n * MIB} for s, n in blocks]
    return {
        "device": device,
        "address": BASE,
        "stream": 0,
        "blocks": listed,
        "segment_pool_id": (0, 0),
    }


# 4 MiB of weights and a 2 MiB block are older than the recording, which ends in a failure.
JOB = {
    "segments": [segment(("active_allocated", 4), ("inactive", 2), ("active_allocated", 8))],
    "device_traces": [
        [
            event("free_completed", 40),
            event("segment_alloc", 0, 100 * MIB),
            event("alloc", 6, 8 * MIB, stream=-4096),
            event("free_requested", 4, 2 * MIB),
            event("free_completed", 4, 2 * MIB),
            event("oom", size=1000 * MIB),
            event("oom", size=20 * MIB),
            event("snapshot", 0, 0),
        ]
    ],
}


def convert(snapshot, *flags, status=0):
    data = snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot)
    return command("convert", "-", *flags, stdin=data, status=status)


def replay(trace, *flags, status=0):
    arguments = ("replay", "-", "--device", "sim:0", "--json", *flags)
    return json.loads(command(*arguments, stdin=trace.encode(), status=status)[0])


def test_a_failed_job_fits_only_with_room_for_the_refused_request():
    trace, messages = convert(JOB)
    assert f"{20 * MIB} bytes" in messages
    figures = replay(trace, "--limit", "32M")
    assert (figures["peak_live_bytes"], figures["failed_allocations"]) == (32 * MIB, 1)
    assert (figures["unknown_frees"], figures["missing_frees"]) == (0, 0)
    replay(trace, "--limit", "30M", status=1)
    assert replay(convert(JOB, "--oom", "none")[0])["peak_live_bytes"] == 14 * MIB
    assert replay(convert(JOB, "--oom", "ALL")[0])["peak_live_bytes"] == 1012 * MIB


@pytest.mark.parametrize("free", ["free_requested", "free_completed"])
def test_any_tail_of_a_history_has_that_tails_peak(free):
    generator, live, events, totals = random.Random(free), {}, [], []
    for _ in range(400):
        slot = generator.randrange(30)
        totals.append(sum(live.values()))
        if slot in live:
            events.append(event(free, slot, live.pop(slot), slot % 3 * 4096))
        else:
            live[slot] = generator.randrange(1, MIB)
            events.append(event("alloc", slot, live[slot], slot % 3 * 4096))
    totals.append(sum(live.values()))
    final = segment(
        *[("active_allocated" if slot in live else "inactive", 1) for slot in range(30)]
    )
    for slot, size in live.items():
        final["blocks"][slot]["requested_size"] = size
    for start in (0, 150, 390, 400):
        trace, messages = convert({"segments": [final], "device_traces": [events[start:]]})
        assert replay(trace, "--verify")["peak_live_bytes"] == max(totals[start:])
        assert ("no history" in messages) == (start == 400)


def test_every_protocol_and_compression_gives_the_same_trace():
    forms = [pickle.dumps(JOB, protocol) for protocol in range(6)]
    forms += [gzip.compress(forms[4]), lzma.compress(forms[4])]
    assert len({convert(form)[0] for form in forms}) == 1
    assert replay(convert(JOB["segments"])[0])["peak_live_bytes"] == 12 * MIB


def test_the_gpu_is_found_or_asked_for():
    rank = {"segments": [segment(("inactive", 1))], "device_traces": [[], [event("alloc", 0, 5)]]}
    assert replay(convert(rank)[0])["peak_live_bytes"] == 5
    rank["device_traces"].append([event("alloc", 0, 7)])
    assert "GPU 1, 2: choose with --device" in convert(rank, status=2)[1]
    assert replay(convert(rank, "--device", "cuda:2")[0])["peak_live_bytes"] == 7
    assert "choose with --device" in convert(rank, "--device", "3", status=2)[1]


def test_files_are_replaced_whole_or_not_at_all(tmp_path):
    source, output = tmp_path / "job.pickle", tmp_path / "job.csv"
    source.write_bytes(pickle.dumps(JOB))
    summary = json.loads(command("convert", source, "--output", output, "--json")[0])
    assert (summary["events"], summary["earlier_blocks"], summary["format_version"]) == (7, 2, 1)
    convert(b"\x80\x04damaged", "--output", output, status=2)
    assert output.read_text() == convert(JOB)[0]
    assert "itself" in command("convert", source, "--output", source, status=2)[1]
    assert "No such file" in command("convert", tmp_path / "gone", status=2)[1]
    assert "cannot write" in convert(JOB, "--output", tmp_path / "no/folder", status=3)[1]
    assert "cannot write" in convert(JOB, "--output", "/dev/full", status=3)[1]
    assert "PYTHON" in command("convert", source, status=3, PYTHON=tmp_path / "gone")[1]
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(5 << 30)
    assert "4 GiB" in command("convert", tmp_path / "huge", status=2)[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["huge", "job.csv", "job.pickle"]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nothing_in_a_pickle_is_run(tmp_path, protocol):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    messages = convert(pickle.dumps(JOB | {"extra": MakesFolder()}, protocol), status=2)[1]
    assert "mkdir', which was not run" in messages
    assert not (tmp_path / "ran").exists()


BAD = {
    "empty": b"",
    "not a pickle": json.dumps(JOB).encode(),
    "zip file": b"PK\x03\x04",
    "cut short": pickle.dumps(JOB)[:-30],
    "compressed data": gzip.compress(pickle.dumps(JOB))[:-30],
    "not a PyTorch memory snapshot": {"weights": 1},
    "no allocation": {"segments": [], "device_traces": [[]]},
    "not a list of lists": {"device_traces": [1]},
    "event 0 has no 'size'": {"device_traces": [[event("alloc", 0, -1)]]},
    "event 1 has no 'addr'": {"device_traces": [[event("alloc", 0), event("alloc")]]},
    "has no 'stream'": {"device_traces": [[event("alloc", 0, 1, "0\n1,2")]]},
    "\\x1b": b"\x80\x02c\x1b[2J\nname\n.",
    "damaged": b"\x80\x04}r\xff\xff\xff\x7f",  # asks for a table of 2^31 objects
    "pickle": b"\x80\x04})" + b"\x85" * 2_000_000 + b"Ns.",  # a key nested two million deep
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_names_its_cause(cause):
    out, messages = convert(BAD[cause], status=2)
    assert cause in messages
    assert out == "" and "Traceback" not in messages and "\x1b" not in messages


def test_the_limit_for_a_converted_failure_is_a_lower_bound():
    figures = replay(convert(JOB)[0], "--find-limit")
    assert (figures["peak_live_bytes"], figures["refused_bytes"]) == (32 * MIB, 20 * MIB)
    assert figures["is_lower_bound"]


def test_a_lone_completed_free_is_no_history():
    snapshot = JOB | {"device_traces": [[event("free_completed", 40), event("snapshot", 0, 0)]]}
    assert "no history" in convert(snapshot)[1]


@pytest.mark.parametrize(
    "history", [[], [event("free_completed", 40)], [event("alloc", 0, 4 * MIB)]]
)
def test_a_gpu_with_only_a_marker_is_not_offered(history):
    segments = [segment(("active_allocated", 4), device=1)]
    trace, _ = convert(
        {"segments": segments, "device_traces": [[event("snapshot", 0, 0)], history]}
    )
    assert f",allocate,{BASE:#x},{4 * MIB}," in trace
