"""Sleep, wake, overflow and offload through PyTorch, beside torch_memory_saver and plain copies."""

import argparse
import importlib.util
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from sections import GB, Session, gib, run_sections, stop
from training import GIB, Process, header, python_worker, row

SCRIPT = "sleep_worker.py"
PEER = "torch_memory_saver"
TIGHT = 1.03
# The driver clears the pages that a sleep has given back, and a wake at once waits for that.
PAUSE_SECONDS = 0.1
MOVES = {
    "first": "First sleep",
    "sleep": "Later sleeps",
    "wake": "Wakes at once",
    "later_wake": "Wakes after a pause",
    "plain_out": "Plain copies out",
    "plain_in": "Plain copies in",
    "unchanged": "Unchanged sleeps",
    "discard": "Discarding",
    "refill": "Waking from that",
}
SPIKE_OVER, JOB_OVER = 1.25, 1.1
# The optimizer's state is this share of the peak: a little more than must leave the card.
STATE_SHARE = 0.105
FAST_LINK = 45 * GB


def start_peer(session: Session, mode: str) -> Process:
    variables = {}
    if mode == "preload":
        (folder,) = package_folders(PEER)
        # The hook is loaded before PyTorch, and needs the runtime that PyTorch's wheels bring.
        runtimes = [p for f in package_folders("nvidia") for p in f.glob("*/lib/libcudart.so.1?")]
        major = runtimes[0].suffix[1:] if runtimes else "13"
        hook = folder.parent / f"{PEER}_hook_mode_preload_cu{major}.abi3.so"
        variables["LD_PRELOAD"] = os.pathsep.join(map(str, [hook, *runtimes[:1]]))
    return session.start(f"{PEER}, {mode} mode", python_worker(SCRIPT, mode), variables)


def package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def time_moves(worker: Process, plain: Process, total: int, rounds: int) -> dict[str, float]:
    """The median milliseconds of each of MOVES that the worker has."""
    times: dict[str, list[float]] = {move: [] for move in MOVES}

    def sleep_and_wake(move: str, wake: str = "wake") -> None:
        times[move].append(worker.ask("sleep", "weights", False, move == "unchanged"))
        time.sleep(0 if wake == "wake" else PAUSE_SECONDS)
        times[wake].append(worker.ask("wake", "weights"))
        if not worker.ask("intact"):
            raise SystemExit(f"the tensors have changed in: {MOVES[move]}")

    worker.ask("load_region", "weights", total, True)
    sleep_and_wake("first")
    for _ in range(rounds):
        times["plain_out"].append(plain.ask("plain_copies", total, 0))
        times["plain_in"].append(plain.ask("plain_copies", 0, total))
        worker.ask("change")
        sleep_and_wake("sleep")
    for _ in range(0 if PEER in worker.name else rounds):
        sleep_and_wake("unchanged", "later_wake")
    # The peer chooses to discard when it allocates, so this takes another region.
    worker.ask("sleep", "weights")
    worker.ask("load_region", "scratch", total, False)
    for _ in range(rounds):
        times["discard"].append(worker.ask("sleep", "scratch", True))
        times["refill"].append(worker.ask("wake", "scratch"))
    return {move: statistics.median(own) for move, own in times.items() if own}


def judge_moves(session: Session, name: str, own: dict[str, float], peers: list[Any]) -> None:
    for move, plain in (("sleep", "plain_out"), ("wake", "plain_in"), ("later_wake", "plain_in")):
        share = own[plain] / own[move]
        text = f"{name}: {MOVES[move].lower()} at {share:.1%} of plain copies; target 90%"
        session.verdict(text, share >= 0.9)
    for move, theirs, target in (("first", "first", 3.5), ("unchanged", "sleep", 4)):
        if peers:
            gain = min(peer[theirs] for peer in peers) / own[move]
            text = f"{name}: {move} sleep {gain:.2f} times as fast as the peer; target {target}"
            session.verdict(text, gain >= target)


def speed(session: Session) -> None:
    total = int(session.options.gib * GIB)
    plain = session.worker("plain copies", SCRIPT)
    free = session.worker("devpool", SCRIPT, "devpool")
    tight = session.worker(f"devpool, limit of {TIGHT}", SCRIPT, "devpool")
    workers = [free, tight]
    if package_folders(PEER):
        # Memory that a virtual machine has never touched is slow to pin. Only the first pays for
        # that, and the targets go by the peer's better mode.
        workers = [start_peer(session, "torch"), free, start_peer(session, "preload"), tight]
    else:
        session.outcomes.append(("not judged", f"{PEER} is not installed"))
    session.wait_for_cuda()

    header(f"{gib(total)} GiB, ms", *MOVES.values())
    found = {}
    for worker in workers:
        with session.attempt(worker.name):
            if worker is tight:
                worker.ask("confine", int(total * TIGHT))
            own = found[worker] = time_moves(worker, plain, total, session.options.rounds)
            row(worker.name, *(f"{own[move]:.0f}" if move in own else "-" for move in MOVES))
        stop(worker)
    peers = [own for worker, own in found.items() if PEER in worker.name]
    for worker in (free, tight):
        if worker in found:
            judge_moves(session, worker.name, found[worker], peers)
    link_rate(plain)


def link_rate(worker: Process) -> float:
    """Prints the rates, and gives the bytes a second that go each way at once."""
    size = 4 * GIB
    out, back, both = (
        size / min(worker.ask("plain_copies", *sizes) for _ in range(3)) * 1e3
        for sizes in ((size, 0), (0, size), (size, size))
    )
    header("The link, GB/s: out", "In", "Each way at once")
    row(*(f"{rate / GB:.1f}" for rate in (out, back, both)))
    return float(both)


def leaving(session: Session) -> None:
    total = int(session.options.gib * GIB)
    worker = session.worker("devpool", SCRIPT, "devpool")
    session.wait_for_cuda()
    header("Region", "GiB", "Left, by the driver's figure", "Stayed, by devpool's, MiB", "Intact")
    for names in (["alone"], ["first of two", "second of two"]):
        regions = worker.ask("leave", [name.split()[0] for name in names], total // len(names))
        for name, found in zip(names, regions, strict=True):
            share = found["left"] / found["bytes"]
            row(name, gib(found["bytes"]), f"{share:.2%}", found["stayed"] >> 20, found["intact"])
            text = f"{name}: {share:.2%} left the card, and came back intact; target 99%"
            session.verdict(text, share >= 0.99 and found["intact"])


def turns(session: Session) -> None:
    count = session.options.turns
    roomy, tight = (session.worker(name, SCRIPT, "devpool") for name in ("no limit", "a limit"))
    session.wait_for_cuda()
    expected = roomy.ask("take_turns", count, None)
    needs = expected["needs"]
    limit = int(max(needs.values()) * 1.1)
    found = tight.ask("take_turns", count, limit)
    pairs = zip(expected["turns"], found["turns"], strict=True)
    same = sum(one["results"] == other["results"] for one, other in pairs)
    switch = statistics.median(turn["switch_ms"] for turn in found["turns"])
    header("Trainer, GiB", "Generator, GiB", "Limit, GiB", "Both fit", "Same results", "Switch, ms")
    sizes = gib(needs["trainer"]), gib(needs["generator"]), gib(limit)
    row(*sizes, found["both_fit"], f"{same} of {count}", f"{switch:.0f}")
    session.verdict("the limit refuses to wake both", not found["both_fit"])
    session.verdict(f"{same} of {count} turns give the same bits as when both fit", same == count)


def losses(steps: list[Any]) -> list[float]:
    return [step["loss"] for step in steps]


def spike_losses(run: Any) -> list[float]:
    return losses([*run["before"], run["spike"], *run["after"]])


def host_pages_gone(run: Any) -> str:
    if run["host_bytes"]:
        return f"{run['host_bytes'] >> 20} MiB stay"
    for count, step in enumerate([run["spike"], *run["after"]]):
        if not step["host_bytes"]:
            return f"after {count} steps"
    return f"after {len(run['after'])} steps and {run['idle_seconds']:.1f} s idle"


def spike(session: Session) -> None:
    batch, rounds = session.options.batch, session.options.rounds
    request = "spike", batch, batch * 5 // 3
    off, on = (session.worker(name, SCRIPT, "devpool") for name in ("no overflow", "overflow"))
    session.wait_for_cuda()
    expected = [off.ask(*request) for _ in range(session.options.spikes)]
    peak = expected[-1]["peak_live"]
    limit = int(peak / SPIKE_OVER)
    off.ask("confine", limit)
    on.ask("confine", limit, peak)

    header(
        f"One batch needs {gib(peak)} GiB of {gib(limit)}",
        *("Steps before, ms", "That step, ms", "With no limit, ms", "Steps after, ms"),
        *("Peak overflow, GiB", "Host pages go", "Same losses"),
    )
    recovered, same = [], []
    for number, reference in enumerate(expected, 1):
        run = on.ask(*request)
        before = statistics.median(step["ms"] for step in run["before"][-5:])
        recovered.append(run["after"][2]["ms"] / before)
        same.append(spike_losses(run) == spike_losses(reference))
        row(
            f"Spike {number}",
            *(f"{ms:.1f}" for ms in (before, run["spike"]["ms"], reference["spike"]["ms"])),
            ", ".join(f"{step['ms']:.1f}" for step in run["after"][:6]),
            *(gib(run["peak_overflow"]), host_pages_gone(run), same[-1]),
        )
    third = statistics.median(recovered)
    session.verdict("every loss is the same as with no limit", all(same))
    session.verdict(
        f"the third step after takes {third:.3f} times as long; target 1.02", third <= 1.02
    )

    cost = statistics.median(off.ask("cost_of_overflow", batch, peak) for _ in range(rounds))
    text = f"while the job fits, overflow makes steps {cost:.3f} times as long; target 1.01"
    session.verdict(text, cost <= 1.01)


def offload(session: Session) -> None:
    width, steps = session.options.width, 3 + session.options.rounds
    worker = session.worker("devpool", SCRIPT, "devpool")
    session.wait_for_cuda()
    rate = link_rate(worker)
    # The peak is linear in the batch.
    small, large = (worker.ask("optimize", width, batch, 1, None) for batch in (32, 64))
    per_sequence = (large["peak_live"] - small["peak_live"]) / 32
    batch = int(64 + (large["state"] / STATE_SHARE - large["peak_live"]) / per_sequence)

    header(f"Batches of {batch}", "Peak, GiB", "Limit, GiB", "On the host, GiB", "Step, ms")

    def measure(name: str, limit: int | None) -> tuple[Any, float]:
        run = worker.ask("optimize", width, batch, steps, limit)
        took = statistics.median(step["ms"] for step in run["steps"][3:])
        host = gib(run["steps"][-1]["host_bytes"])
        row(name, gib(run["peak_live"]), gib(limit) if limit else "-", host, f"{took:.1f}")
        return run, took

    expected, fast = measure("No limit", None)
    found, slow = measure("Optimizer state offloaded", int(expected["peak_live"] / JOB_OVER))
    session.verdict("every loss is the same", losses(found["steps"]) == losses(expected["steps"]))
    text = f"a step takes {slow / fast:.2f} times as long at {rate / GB:.1f} GB/s; target 1.6 at 45"
    if rate >= FAST_LINK or slow <= 1.6 * fast:
        session.verdict(text, slow <= 1.6 * fast)
    else:
        session.outcomes.append(("not judged", text))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=16, help="of tensors, in speed and leaving")
    parser.add_argument("--rounds", type=int, default=5, help="the median counts")
    parser.add_argument("--turns", type=int, default=50, help="of the trainer and the generator")
    parser.add_argument("--spikes", type=int, default=3, help="the median counts")
    parser.add_argument("--batch", type=int, default=96, help="before and after a spike")
    parser.add_argument("--width", type=int, default=2304, help="in offload; a multiple of 12")
    quick = {"gib": 2, "rounds": 1, "turns": 3, "spikes": 1, "batch": 48, "width": 768}
    return run_sections(parser, (speed, leaving, turns, spike, offload), quick)


if __name__ == "__main__":
    sys.exit(main())
