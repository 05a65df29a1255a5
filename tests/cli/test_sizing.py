"""How much memory a job needs, from its trace: also when it ran out, or outgrows a usual card."""

import random

import pytest
from command import HEADER, MIB, devpool, replay, row

GIB = 1 << 30
START = HEADER + row("allocate", 1, 100 * MIB) + row("allocate", 2, 50 * MIB)
REFUSAL = row("allocate failure", 0, 60 * MIB)
# It unwinds, and allocates a little to report the error.
DEATH = row("free", 2, 50 * MIB) + row("allocate", 3, 512) + row("free", 1, 100 * MIB)


@pytest.mark.parametrize("refusal", [REFUSAL, row("allocate", 0, 60 * MIB, stream=7)])
def test_the_limit_for_a_job_that_ran_out_has_room_for_the_refused_request(refusal):
    trace = START + row("allocate failure", 0, 1 << 40) + refusal + DEATH
    found = replay(trace, "--find-limit", "--verify").json
    assert (found["tightest_limit_bytes"], found["refused_bytes"]) == (210 * MIB, 60 * MIB)
    assert found["is_lower_bound"]
    text = devpool("replay", "-", "--device", "sim:0", "--find-limit", stdin=trace).out
    assert "lower bound" in text and "60 MiB" in text
    plain = replay(trace)
    assert plain.json["peak_live_bytes"] == 150 * MIB and "ran out" in plain.err


@pytest.mark.parametrize(
    "rest",
    [
        row("free", 1, 100 * MIB) + row("allocate", 3, 60 * MIB),
        row("free", 2, 50 * MIB) + (row("allocate", 3, 30 * MIB) + row("free", 3, 30 * MIB)) * 7,
    ],
    ids=["the retry succeeds", "it goes on with smaller batches"],
)
def test_a_refusal_that_the_job_survived_is_not_counted(rest):
    found = replay(START + REFUSAL + rest, "--find-limit").json
    assert (found["tightest_limit_bytes"], found["is_lower_bound"]) == (150 * MIB, False)


def test_an_absurd_refusal_fits_nowhere():
    trace = START + row("allocate failure", 0, 2**64 - 1)
    assert replay(trace, "--find-limit", status=1).json["tightest_limit_bytes"] is None


def test_the_report_marks_where_the_job_ran_out():
    model = devpool("report", "-", "--json", stdin=START + REFUSAL + DEATH).json
    chart = model["sections"][0]["chart"]
    assert (chart["mark"], chart["mark_label"]) == (1, "out of memory")
    assert chart["refusal"] == {"point": 1, "live_bytes": 150 * MIB, "requested_bytes": 60 * MIB}
    assert "ran out" in model["notes"][0] and "ran out" in model["sections"][0]["map"]["title"]


def test_the_simulated_card_is_as_large_as_the_question_needs():
    trace = HEADER + row("allocate", 1, 100 * GIB)
    assert replay(trace, "--limit", "140G").json["limit_bytes"] == 140 * GIB
    assert replay(trace).json["finished"]
    assert replay(trace, "--find-limit").json["tightest_limit_bytes"] == 100 * GIB
    assert "DEVPOOL_SIM_MEMORY" not in replay(trace, "--limit", "90G", status=1).err
    assert replay(trace, "--limit", "50%", status=1).json["limit_bytes"] == 40 * GIB
    sized = replay(trace, "--limit", "140G", status=1, DEVPOOL_SIM_MEMORY="94G")
    assert "has 94 GiB; DEVPOOL_SIM_MEMORY" in sized.err
    chart = devpool("report", "-", "--json", "--limit", "140G", stdin=trace).json["sections"][0]
    assert chart["chart"]["points"] == [[100 * GIB, 100 * GIB, 140 * GIB]]


@pytest.mark.parametrize(
    "cap",
    [
        {"DEVPOOL_OUTER_GROUPS": "user-alice/gpu=10G"},
        {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU0_LIMIT": "10G"},
        {"DEVPOOL_GROUP": "team", "DEVPOOL_SUBGROUP": "a", "DEVPOOL_SUBGROUP_GPU_LIMIT": "10G"},
        {"CUDA_DEVICE_MEMORY_LIMIT_0": "10g"},
    ],
)
def test_the_shell_s_cap_does_not_answer_the_question(cap, tmp_path):
    trace, cap = HEADER + row("allocate", 1, 20 * GIB), cap | {"DEVPOOL_DIR": str(tmp_path)}
    assert replay(trace, status=1, **cap).json["limit_bytes"] == 10 * GIB
    assert replay(trace, "--limit", "60G", **cap).json["limit_bytes"] == 60 * GIB
    assert replay(trace, "--find-limit", **cap).json["tightest_limit_bytes"] == 20 * GIB
    (section,) = devpool("report", "-", "--json", stdin=trace, **cap).json["sections"]
    assert section["chart"]["points"] == [[20 * GIB, 20 * GIB, 0]]


@pytest.mark.parametrize("flags", [[], ["--find-limit"], ["--find-limit", "--device", "cpu"]])
def test_a_question_is_not_logged_as_a_job_that_ran_out(host, flags):
    asked = (START, "--limit", "120M", *flags)
    replay(*asked, status=1, DEVPOOL_DIR=str(host.directory))
    assert host.run("events", "--json").json["events"] == []
    replay(*asked, status=1, DEVPOOL_DIR=str(host.directory), DEVPOOL_PUBLISH="on")
    assert host.run("events", "--json", "--out-of-memory").json["events"]


@pytest.mark.parametrize("seed", range(4))
def test_the_limit_found_holds_when_it_is_replayed(seed):
    draw, live, trace = random.Random(seed), {}, HEADER
    for _ in range(300):
        slot = draw.randrange(1, 40)
        if slot in live:
            trace += row("free", slot, *live.pop(slot))
        else:
            live[slot] = draw.randrange(1, 16 * MIB), 16 * draw.randrange(3)
            trace += row("allocate", slot, *live[slot])
    once = replay(trace, "--find-limit", "--repeat", 1).json["tightest_limit_bytes"]
    replay(trace, "--limit", once)
    replay(trace, "--limit", once - 2 * MIB, status=1)
    lasting = replay(trace, "--find-limit").json["tightest_limit_bytes"]
    assert replay(trace, "--limit", lasting, "--repeat", 10).json["passes"] == 10
    assert once <= lasting < 1.1 * once
