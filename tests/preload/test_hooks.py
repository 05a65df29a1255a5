"""What the hooks do: the cases in C, and what takes several processes or the command."""

import csv
import json
import sys

import pytest
from shimmed import (
    BUILD,
    CASES,
    DEVPOOL,
    MIB,
    OUT_OF_MEMORY,
    ROOT,
    SHIM,
    gpu_pool,
    has_gpu,
    needs_plain_shim,
    needs_shim,
    on_stand_in,
    process_stats,
    run,
    stats,
)

pytestmark = needs_shim
LIMITED = (DEVPOOL, "run", "--limit", "256M")


def cases(*which):
    return run(CASES, "list", *which, **on_stand_in()).stdout.split() if CASES.exists() else []


@pytest.mark.parametrize("name", cases("stand-in"))
def test_on_the_stand_in(name):
    assert run(*LIMITED, CASES, name, **on_stand_in()).stdout == f"{name}: passed\n"


@pytest.mark.parametrize("name", cases())
def test_on_a_card(name):
    if not has_gpu():
        pytest.skip("there is no GPU")
    assert run(*LIMITED, CASES, name).stdout.startswith(f"{name}: passed")


NOT_UNDER_SWAP = {
    # These expect whole blocks, or the driver's own pools.
    *("limit", "lowered_limit", "ipc", "full_card", "green_context", "broken_captures"),
    *("ordered", "own_pools", "graph_nodes"),
    # The pools of pages keep the primary context alive.
    *("release", "made_contexts"),
    # It passes, but with a warning.
    "reset_in_capture",
}


@pytest.mark.parametrize("name", sorted(set(cases("stand-in")) - NOT_UNDER_SWAP))
def test_under_swap_on_the_stand_in(name):
    done = run(*LIMITED, "--swap", CASES, name, **on_stand_in())
    assert (done.stdout, done.stderr) == (f"{name}: passed\n", "")


def obeyed(lines, *prefix, **variables):
    return run(*prefix, CASES, "obey", stdin="\n".join(lines), **on_stand_in(**variables))


@pytest.mark.parametrize(
    "variables",
    [
        {"DEVPOOL_GPU_LIMIT": "100M"},
        {"DEVPOOL_GPU0_LIMIT": "100 MiB"},
        {"CUDA_DEVICE_MEMORY_LIMIT": "100m", "DEVPOOL_CONTEXT_CHARGE": "off"},
    ],
)
def test_variables_alone_are_enough(variables):
    done = obeyed(["alloc 60", "alloc 60", "info"], LD_PRELOAD=str(SHIM), **variables)
    assert done.stdout.splitlines() == ["0", OUT_OF_MEMORY, "40 100"]
    assert done.stderr == ""


def test_without_a_limit_the_card_is_whole():
    done = obeyed(["alloc 60", "info", "free", "info"], DEVPOOL, "run")
    assert done.stdout.splitlines() == ["0", "4036 4096", "0", "4096 4096"]


def test_a_limit_that_cannot_be_read_is_not_ignored():
    done = obeyed(["alloc 2", "create 2"], LD_PRELOAD=str(SHIM), DEVPOOL_GPU_LIMIT="lots")
    assert done.stdout.split() == ["1", "1"]
    assert done.stderr.count('DEVPOOL_GPU_LIMIT="lots"') == 1


def test_the_log_says_which_limit_refused():
    assert (
        "refused by the limit of 256 MiB"
        in obeyed(["alloc 300"], *LIMITED, DEVPOOL_LOG="info").stderr
    )


def test_the_context_can_be_charged():
    done = obeyed(["info", "alloc 200"], *LIMITED, DEVPOOL_CONTEXT_CHARGE="100M")
    assert done.stdout.splitlines() == ["156 256", OUT_OF_MEMORY]


def test_unpooled_keeps_nothing(start):
    program = start(*LIMITED, CASES, "obey", **on_stand_in(DEVPOOL_GPU_POLICY="unpooled"))
    assert [program.ask("alloc 8"), program.ask("free")] == ["0", "0"]
    assert gpu_pool(program.pid)["reserved_bytes"] == 0


def test_the_command_sees_and_steers_the_program(start):
    program = start(*LIMITED, CASES, "obey", **on_stand_in())
    assert {
        program.ask(line) for line in ("create 64", "alloc 32", "free", "alloc 32", "free")
    } == {"0"}
    pool = gpu_pool(program.pid)
    assert [pool[f"{key}_bytes"] // MIB for key in ("live", "reserved", "limit")] == [64, 96, 256]
    assert (pool["allocations"], pool["hits"]) == (3, 1)

    run(DEVPOOL, "trim", program.pid)
    assert gpu_pool(program.pid)["reserved_bytes"] == 64 * MIB
    run(DEVPOOL, "limit", "--group", process_stats(program.pid)["group"], "1G")
    assert program.ask("info") == "960 1024"
    run(DEVPOOL, "limit", program.pid, "80M")
    assert program.ask("alloc 32") == OUT_OF_MEMORY


def test_members_share_a_limit_and_give_back_their_caches(start):
    first = start(*LIMITED, "--group", "team", CASES, "obey", **on_stand_in())
    assert first.ask("alloc 200") == "0"
    second = start(DEVPOOL, "run", "--group", "team", CASES, "obey", **on_stand_in())
    assert [second.ask("info"), second.ask("alloc 100")] == ["56 256", OUT_OF_MEMORY]
    assert [first.ask("free"), second.ask("alloc 100"), first.ask("info")] == ["0", "0", "156 256"]


PARENT = """
import subprocess, sys
def child():
    return subprocess.Popen(sys.argv[1:], stdin=-1, stdout=-1, text=True, cwd="/")
for process in [child(), child()]:
    print("alloc 150", file=process.stdin, flush=True)
    print(process.stdout.readline().strip())
"""


@needs_plain_shim
def test_children_share_the_limit_and_other_runs_do_not(start):
    assert start(*LIMITED, CASES, "obey", **on_stand_in()).ask("alloc 256") == "0"
    done = run(*LIMITED, sys.executable, "-c", PARENT, CASES, "obey", **on_stand_in())
    assert done.stdout.split() == ["0", OUT_OF_MEMORY]


@pytest.mark.parametrize(
    "outer",
    [
        {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "400M"},
        {"CUDA_DEVICE_MEMORY_LIMIT": "400m", "DEVPOOL_CONTEXT_CHARGE": "off"},
    ],
)
def test_a_limit_inside_a_group_neither_lifts_nor_lowers_the_groups(start, outer):
    first, second = (start(*LIMITED, CASES, "obey", **on_stand_in(**outer)) for _ in range(2))
    assert [first.ask("alloc 256"), first.ask("alloc 2")] == ["0", OUT_OF_MEMORY]
    assert [second.ask("info"), second.ask("alloc 200")] == ["144 256", OUT_OF_MEMORY]
    assert [first.ask("free"), second.ask("alloc 200")] == ["0", "0"]
    assert sorted(group["limit_bytes"] // MIB for group in stats()["groups"]) == [256, 256, 400]


ASK_NVML = """
from ctypes import *
nvml, card, memory = CDLL("libnvidia-ml.so.1"), c_void_p(), (c_uint64 * 3)()
for index in range(2):
    nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(card))
    nvml.nvmlDeviceGetMemoryInfo(card, memory)
    print(*(size >> 20 for size in memory))
assert "libcuda" not in open("/proc/self/maps").read()
"""


@needs_plain_shim
def test_nvml_tells_the_limit_without_starting_cuda(start):
    def ask(*flags, **variables):
        command = (DEVPOOL, "run", *flags, sys.executable, "-c", ASK_NVML)
        return run(*command, **on_stand_in(**variables)).stdout.splitlines()

    whole = "4096 4096 0"
    assert ask() == [whole, whole]
    assert ask("--limit", "25%") == ["1024 1024 0"] * 2
    for visible in ("1,0", "GPU-a1a1"):
        assert ask(DEVPOOL_GPU0_LIMIT="1G", CUDA_VISIBLE_DEVICES=visible) == [whole, "1024 1024 0"]
    assert (
        start(*LIMITED, "--group", "team", CASES, "obey", **on_stand_in()).ask("alloc 200") == "0"
    )
    assert ask("--group", "team") == ["256 56 200", whole]


def test_a_trace_has_every_kind_and_replays(tmp_path):
    lines = ["alloc 32", "free", "create 64", "alloc 31", "alloc 300"]
    obeyed(lines, *LIMITED, "--trace", tmp_path / "job.csv")
    (trace,) = tmp_path.glob("job.*.gpu0.csv")
    rows = [
        (r["Action"], int(r["Size"]) // MIB) for r in csv.DictReader(trace.read_text().splitlines())
    ]
    assert [size for _, size in rows] == [32, 32, 64, 31, 300]
    assert [action for action, _ in rows][1::3] == ["free", "allocate failure"]
    replay = run(DEVPOOL, "replay", tmp_path / "job.csv", "--device", "sim:0", "--json")
    assert json.loads(replay.stdout)["peak_live_bytes"] == 95 * MIB


def test_the_name_of_a_trace_leads_to_the_latest_run_and_replaces_no_file(tmp_path):
    for size in (2, 4):
        assert obeyed([f"alloc {size}"], *LIMITED, "--trace", tmp_path / "job").stderr == ""
        assert f",{size * MIB}," in (tmp_path / "job").read_text()
    assert len(list(tmp_path.glob("job.*.gpu0"))) == 2
    (tmp_path / "mine.csv").write_text("mine")
    assert "exists" in obeyed(["alloc 2"], *LIMITED, "--trace", tmp_path / "mine.csv").stderr
    assert (tmp_path / "mine.csv").read_text() == "mine"


def test_leaks_outlast_the_context_at_exit(tmp_path):
    variables = on_stand_in(DEVPOOL_SNAPSHOT=str(tmp_path / "job.json"), DEVPOOL_STACKS="on")
    run(*LIMITED, CASES, "exiting", **variables)
    (snapshot,) = tmp_path.glob("job.*.exit.json")
    pools = {pool["device"]: pool for pool in json.loads(snapshot.read_text())["pools"]}
    assert [block["size"] // MIB for block in pools["gpu:0"]["blocks"]] == [32, 4, 4]
    assert "hold_all_kinds" in run(DEVPOOL, "leaks", snapshot).stdout
    run(DEVPOOL, "report", snapshot, "--output", tmp_path / "report.html")


PACKAGE = """
import ctypes, devpool
from devpool._blocks import pool
driver, handle, size = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_size_t()
pool("gpu:0").allocate(100 << 20)
driver.cuDevicePrimaryCtxRetain(ctypes.byref(handle), 0)
driver.cuCtxSetCurrent(handle)
driver.cuMemAlloc_v2(ctypes.byref(handle), ctypes.c_size_t(50 << 20))
driver.cuMemGetInfo_v2(ctypes.byref(size), None)
print(devpool.get_limit("gpu:0").held_bytes >> 20, size.value >> 20)
"""


@needs_plain_shim
def test_the_python_package_is_charged_once():
    variables = on_stand_in(PYTHONPATH=str(ROOT / "python"), BUILD_DIR=str(BUILD))
    done = run(*LIMITED, sys.executable, "-c", PACKAGE, **variables)
    assert done.stdout.split() == ["150", "106"]
