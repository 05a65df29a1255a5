"""The shim under --swap and --overflow, on the stand-in. member.c has the commands."""

import select
import sys
import time

import pytest
from shimmed import (
    DEVPOOL,
    MIB,
    OUT_OF_MEMORY,
    PROGRAMS,
    STAND_IN,
    needs_plain_shim,
    needs_shim,
    on_stand_in,
    process_stats,
    run,
)

pytestmark = needs_shim
MEMBER = PROGRAMS / "member"
GROUP = ("--group", "team", "--limit", "64M")
SWAP = (*GROUP, "--swap", "--turn", "20ms")
OVERFLOW = (*GROUP, "--overflow", "64M")
WAYS = ["linked", "library", "dlsym", "dlsym-next", "proc-address"]
INVALID_VALUE, NOT_INITIALIZED = "1", "3"
RETAIN, REMAP, MAP_TWICE, EXPORT, BIND = (f"handle {use}" for use in range(5))
HOST = 2  # to the stand-in, in place of a card


def do(program, *lines):
    assert [(line, program.ask(line)) for line in lines] == [(line, "0") for line in lines]


@pytest.fixture
def member(start):
    def start_one(*lines, flags=SWAP, command=(MEMBER,)):
        program = start(DEVPOOL, "run", *flags, "--", *command, **on_stand_in())
        do(program, *lines)
        return program

    return start_one


def resident(program, where=0):
    return int(program.ask(f"resident {where}"))


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def shows(program, **wanted):
    eventually(lambda: wanted.items() <= process_stats(program.pid)["swap"].items())


def put_to_sleep(program, *flags):
    run(DEVPOOL, "sleep", program.pid, *flags)
    assert resident(program) == 0


def answers(*lines, flags=SWAP):
    return run(DEVPOOL, "run", *flags, MEMBER, stdin="\n".join(lines), **on_stand_in())


@pytest.mark.parametrize(
    ("context", "kind"),
    [
        *(("primary", kind) for kind in ("alloc", "pitch", "async", "bare")),
        *(("context", kind) for kind in ("alloc", "pitch")),
    ],
)
def test_two_programs_keep_their_bytes_through_swaps(member, context, kind):
    """Each leaves with a launch that has not run."""
    pair = [member(context, f"{kind} 5", f"{kind} 43", "launch") for _ in range(2)]
    for program, other in [pair, pair[::-1]] * 2:
        do(program, "check", "launch")
        assert resident(program) >= 48
        assert 0 < resident(other) <= 64 - resident(program)
    for program in pair:
        do(program, "free", "check", f"{kind} 50", "check")


def test_memory_that_the_program_maps_moves_whole_and_keeps_its_handle(member):
    pair = [member("alloc 4", "create 8", "create 36", "launch") for _ in range(2)]
    for program, other in [pair, pair[::-1]] * 2:
        do(program, RETAIN, REMAP, "check", "launch")
        assert (resident(program), resident(other)) == (48, 0)
        shows(other, away_bytes=48 * MIB, fixed_bytes=0)
    assert all(process_stats(program.pid)["swap"]["swaps_in"] >= 2 for program in pair)
    for program in pair:
        do(program, "free", "free", "check")
        assert resident(program) == 4
        assert not any(pool["asleep_bytes"] for pool in process_stats(program.pid)["pools"])


def test_mapped_memory_stays_whole_when_the_host_has_no_room(member, monkeypatch):
    monkeypatch.setenv("DEVPOOL_PINNED_LIMIT", "20M")
    first, second = member("create 12", "create 40"), member()
    assert second.ask("alloc 40") == OUT_OF_MEMORY
    do(first, "check")
    do(second, "alloc 20", "check")
    do(first, "check")


def test_mapped_memory_outlasts_a_reset(member):
    program = member("context", "create 10")
    for _ in range(2):
        put_to_sleep(program, "--until-used")
        do(program, "check", "primary", "end 1", "primary", "context", "check")


@pytest.mark.parametrize(("line", "named"), [(BIND, "multicast"), ("open", "GDRCopy")])
def test_memory_that_other_devices_may_reach_stays(member, capfd, line, named):
    first, second = member("alloc 20", "create 20", line), member()
    assert second.ask("alloc 40") == OUT_OF_MEMORY
    shows(first, exempt=True, movable_bytes=0, fixed_bytes=40 * MIB)
    do(first, "check")
    assert f"since it uses {named}" in capfd.readouterr().err


def test_busy_threads_take_turns(member):
    pair = [member("alloc 12", "async 12", "context", "alloc 12", "alloc 12") for _ in range(2)]
    for program in pair:
        do(program, "spin 1")
    for program in pair:
        eventually(lambda p=program: process_stats(p.pid)["swap"]["swaps_in"] >= 5)
    for program in pair:
        do(program, "spin 0", "check")


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("binary", ["member", "member-now"])
def test_an_unknown_function_passes_the_gate_with_all_its_arguments(member, binary, way):
    """The second call finds the function bound."""
    program = member("alloc 8", command=[PROGRAMS / binary])
    for _ in range(2):
        put_to_sleep(program, "--until-used")
        do(program, f"launch {WAYS.index(way)}")
        assert resident(program) == 8
        do(program, "check")


LATE_DRIVER = """
import sys
from ctypes import *
first = CDLL(sys.argv[1])
handle, address, record = c_void_p(), c_void_p(), (c_long * 16)()
driver = CDLL("libcuda.so.1")
early = None if hasattr(first, "launch") else first.cuFutureLaunch
assert not driver.cuInit(0) and not driver.cuDevicePrimaryCtxRetain(byref(handle), 0)
assert not driver.cuCtxSetCurrent(handle) and not driver.cuMemAlloc_v2(byref(address), 8 << 20)
launch = CDLL("liblaunch.so").launch
for line in sys.stdin:
    print(launch(early, address, record) if "launch" in line else driver.stand_in_used(0) >> 20)
    sys.stdout.flush()
"""


@needs_plain_shim
@pytest.mark.parametrize("first", ["liblaunch.so", "libcuda.so.1"])
def test_a_driver_that_is_loaded_late_is_gated(member, first):
    program = member("launch", command=[sys.executable, "-c", LATE_DRIVER, STAND_IN / first])
    put_to_sleep(program, "--until-used")
    do(program, "launch")
    assert resident(program) == 8


def test_a_call_waits_until_the_program_is_woken(member):
    program = member("alloc 8")
    put_to_sleep(program)
    program.tell("launch")
    assert not select.select([program.process.stdout], [], [], 0.3)[0]
    run(DEVPOOL, "wake", program.pid)
    assert program.hear() == "0"
    do(program, "check")


@pytest.mark.parametrize("context", ["primary", "context"])
def test_harmless_calls_leave_a_program_asleep(member, context):
    program = member("async 6", context, "alloc 8", "alloc 20", "launch")
    put_to_sleep(program, "--until-used")
    assert program.ask("info") == "30"
    do(program, "free", "free")
    assert resident(program) == 0
    do(program, "primary", "check")
    put_to_sleep(program)
    do(program, "free")
    assert resident(program) == 0


def test_a_sleeping_program_can_exit(member):
    program = member("alloc 8", "context", "alloc 8")
    put_to_sleep(program)
    assert program.process.communicate(timeout=120)[0] == ""
    assert program.process.returncode == 0


def test_what_others_can_move_counts_as_free(member):
    shows(
        member("alloc 20", "create 10", "create 10", EXPORT),
        movable_bytes=30 * MIB,
        fixed_bytes=10 * MIB,
    )
    program = member("alloc 4")
    assert program.ask("info") == "50"
    assert program.ask("alloc 56") == OUT_OF_MEMORY
    do(program, "alloc 50", "check")


@pytest.mark.parametrize(
    "lines",
    [
        ["create 10", EXPORT],
        ["create 10", MAP_TWICE],
        ["create 10", "export 1"],
        ["pitch 10", "export 1"],
    ],
    ids=" ".join,
)
def test_memory_that_cannot_move_stays_and_is_shown(member, lines):
    program = member(*lines, "alloc 20")
    run(DEVPOOL, "sleep", program.pid, "--until-used")
    assert resident(program) == 10
    shows(program, movable_bytes=0, fixed_bytes=10 * MIB)
    do(program, "check")


def test_ordered_memory_of_a_made_context_stays_with_the_driver(member):
    program = member("context", "async 32", "alloc 20")
    run(DEVPOOL, "sleep", program.pid, "--until-used")
    shows(program, movable_bytes=0, fixed_bytes=32 * MIB, away_bytes=20 * MIB)
    do(program, "check", "free 1", "check")


def test_an_exempt_program_keeps_whole_blocks(member):
    exempt = member("alloc 40", "export", flags=(*GROUP, "--swap-exempt"))
    program = member("alloc 20")
    assert program.ask("alloc 20") == OUT_OF_MEMORY
    do(exempt, "alloc 20", "check")
    assert resident(program) <= 4
    do(exempt, "free")
    do(program, "check")


@pytest.mark.parametrize("flags", [SWAP, OVERFLOW], ids=["swap", "overflow"])
def test_pointers_are_described_as_blocks(member, flags):
    program = member("alloc 1", "alloc 1", "pitch 3", "async 5", "context", "alloc 41", flags=flags)
    if flags is SWAP:
        put_to_sleep(program, "--until-used")
    else:
        do(program, "alloc 41")
        assert resident(program, HOST) > 0
    do(program, "describe")


def test_legacy_ipc_names_the_flag():
    done = answers("alloc 4", "export", "export", "check")
    assert done.stdout.split() == ["0", INVALID_VALUE, INVALID_VALUE, "0"]
    assert done.stderr.count("cuIpcGetMemHandle") == 1 and "--swap" in done.stderr


@pytest.mark.parametrize("asleep", [False, True])
def test_a_contexts_end_frees_its_pages(member, asleep):
    program = member("alloc 4")
    for _ in range(2):
        do(program, "context", "alloc 50", "launch")
        if asleep:
            put_to_sleep(program, "--until-used")
        do(program, "end")
        assert resident(program) == 4
    do(program, "alloc 60", "check")


@pytest.mark.parametrize("asleep", [False, True])
def test_a_reset_frees_the_primary_contexts_pages_and_no_others(member, asleep):
    program = member("context", "alloc 4")
    for _ in range(3):
        do(program, "primary", "alloc 30", "async 10", "async 10", "free", "launch")
        if asleep:
            put_to_sleep(program, "--until-used")
        do(program, "end 1")
        assert resident(program) == 4
    do(program, "primary", "alloc 60", "check", "free", "free")
    run(DEVPOOL, "trim", program.pid)
    assert resident(program) == 0


def test_a_pool_that_is_empty_at_a_reset_works_afterwards(member):
    program = member()
    for _ in range(2):
        do(program, "async 10", "async 10", "free")
        put_to_sleep(program, "--until-used")
        do(program, "check", "free")
        put_to_sleep(program, "--until-used")
        do(program, "end 1", "primary")


def test_a_reset_of_one_card_leaves_anothers_pages_able_to_move(member):
    program = member("primary 1", "alloc 8", "primary 0", "alloc 4")
    for _ in range(2):
        put_to_sleep(program, "--until-used")
        do(program, "primary 0", "end 1", "primary 1", "check")
    do(program, "free")
    run(DEVPOOL, "trim", program.pid)
    assert resident(program, 1) == 0


def test_a_program_swaps_between_a_reset_and_its_next_context(member):
    program = member("context", "alloc 40", "primary", "alloc 4", "end 1")
    do(member("alloc 60"), "check")
    do(program, "primary", "check")


@pytest.mark.parametrize(
    "grant", [["alloc 8", "primary 1", "peer"], ["access 1", "async 8", "primary 1"]], ids=str
)
def test_a_peer_keeps_its_access_through_a_swap(member, grant):
    program = member(*grant, "launch")
    put_to_sleep(program, "--until-used")
    do(program, "check", "primary 0", "alloc 40", "primary 1", "check")


def test_an_open_capture_is_passed_over(member):
    capturing = member("alloc 24", "capture 1")
    idle = member("alloc 24")
    do(member("alloc 36"), "check")
    assert resident(capturing) == 24 > resident(idle)
    do(capturing, "capture 0")
    do(member("alloc 64"), "check")
    do(capturing, "check")


def test_nothing_is_cached_above_a_limit(member):
    program = member("alloc 20", "alloc 40")
    run(DEVPOOL, "limit", program.pid, "16M")
    do(program, "free")
    assert resident(program) == 20


@pytest.mark.parametrize("flag", ["--swap", "--overflow=1G"])
def test_the_drivers_own_need_takes_the_cache(flag):
    done = answers("alloc 200", "free", "module 4000", "module 200", flags=[flag])
    assert done.stdout.split() == ["0", "0", "0", OUT_OF_MEMORY]


def test_a_forked_child_does_not_wait_for_its_parents_gate(member):
    program = member("alloc 8")
    assert program.ask("fork") == NOT_INITIALIZED
    put_to_sleep(program)
    assert program.ask("fork") == NOT_INITIALIZED
    assert resident(program) == 0
    run(DEVPOOL, "wake", program.pid)
    do(program, "check")


@needs_plain_shim
def test_a_child_process_swaps(member):
    launcher = member("alloc 40", command=["sh", "-c", '"$0"; exit', MEMBER])
    do(member("alloc 60"), "check")
    do(launcher, "check")
    put_to_sleep(launcher, "--until-used")
    do(launcher, "check")


@pytest.mark.parametrize("context", ["primary", "context"])
def test_overflowed_blocks_return_once_there_is_room(member, context):
    program = member(context, "alloc 50", "alloc 40", "launch", flags=OVERFLOW)
    assert resident(program) <= 64 and resident(program, HOST) >= 26
    assert program.ask("alloc 60") == OUT_OF_MEMORY
    do(program, "free 1", "launch")
    eventually(lambda: resident(program, HOST) == 0)
    do(program, "check")


@pytest.mark.parametrize(
    ("flags", "is_gated"),
    [((), False), (("--overflow", "off"), False), (SWAP, True), (OVERFLOW, True)],
    ids=["plain", "off", "swap", "overflow"],
)
def test_only_the_flags_bring_the_gate_and_pages(flags, is_gated):
    done = answers("direct", "alloc 4", "export", flags=flags)
    assert done.stdout.split() == (["0", "0", INVALID_VALUE] if is_gated else ["3", "0", "0"])
