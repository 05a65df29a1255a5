"""The sections on time."""

import statistics
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from measure import SCALING, Job, Run, ratio
from report import Target, number
from study import MS, Jobs, Study, cell, figure, judge, minus
from synthetic import growth_trace, mixed_trace, pair_trace
from workers import ASYNC, CACHING_PEERS, DEVPOOL, EXPANDABLE, HOST_ALLOC, MALLOC, PYTORCH

RAW = "devpool, raw handle"
TORCH_MODES = (PYTORCH, EXPANDABLE)
THREADS = 8
SCALING_CASES = 5
KIB, MIB = 1 << 10, 1 << 20


def with_tail(run: Run, scale: float = 1, digits: int = 1) -> str:
    return cell(run, f"{figure(run, 'ns_per_call', scale, digits)} ({figure(run, 'p999_ns')})")


def tail_note(runs: Iterable[Run]) -> str:
    costs = [cost for run in runs if (cost := run.get("clock_ns"))]
    return (
        " In brackets is the 99.9th percentile of a single call in nanoseconds, timed apart, less "
        f"{number(statistics.median(costs) if costs else None)} ns for reading the clock."
    )


def values(runs: dict[str, Run], key: str, scale: float = 1) -> dict[str, float | None]:
    return {name: run.get(key, scale) for name, run in runs.items()}


def with_raw(s: Study, job: Job) -> Jobs:
    ours = {DEVPOOL: (DEVPOOL, job), RAW: (DEVPOOL, replace(job, raw=True))}
    return ours | {name: (name, job) for name in s.pools}


def pair(s: Study) -> None:
    target = s.report.target("Hot pair on a bound stream: 25 times as fast as cudaMallocAsync")
    panel = s.report.panel("Hot pair: ns to allocate and free")
    table = s.report.table(
        "Hot pair",
        "Nanoseconds to allocate and free one block on a created stream. The speed-up is over "
        "cudaMallocAsync.",
        ["size", DEVPOOL, RAW, *s.pools[1:], "speed-up"],
    )
    seen: list[Run] = []
    for label, size in (("4 KiB", 4 * KIB), ("4 MiB", 4 * MIB)):
        runs = s.in_turns(with_raw(s, Job(pair_trace(size, 10_000), passes=6, tail=True)))
        times = values(runs, "ns_per_call", 2)
        gain = ratio(times.get(ASYNC), times[DEVPOOL])
        verdict = judge(target, label, runs[DEVPOOL], minus(gain, 25), number(gain, 1))
        table.rows.append([label, *(with_tail(run, 2) for run in runs.values()), verdict])
        panel.add(label, times)
        seen += runs.values()
    table.note += tail_note(seen)


def call_rate(run: Run) -> float | None:
    """In millions a second."""
    return ratio(1000, run.get("ns_per_call"))


def threads(s: Study) -> None:
    targets = {
        DEVPOOL: s.report.target(f"{THREADS} threads on bound streams: 6 times one thread's rate"),
        RAW: s.report.target(f"{THREADS} threads on raw handles: 6 times one thread's rate"),
    }
    panel = s.report.panel("Threads on one pool: million calls a second (higher is better)")
    table = s.report.table(
        "Threads",
        "Million calls a second, of all threads together. Each has its own stream, and all share "
        "one pool. `pair` allocates and frees 4 KiB; `mixed` replaces 64 live blocks at random, "
        "with sizes from 256 bytes to 4 MiB.",
        ["work", "allocator", "1 thread", f"{THREADS} threads", "ratio"],
    )
    seen: list[Run] = []
    for work, trace in (("pair", pair_trace(4 * KIB, 1024)), ("mixed", mixed_trace(64, 1024))):
        one, many = (
            s.in_turns(with_raw(s, Job(trace, threads=count)), again=targets.__contains__)
            for count in (1, THREADS)
        )
        for name in one:
            both = one[name], many[name]
            gain = ratio(call_rate(many[name]), call_rate(one[name]))
            shown = number(gain, 2)
            if name in targets:
                worse = many[name] if one[name].finished else one[name]
                shown = judge(targets[name], work, worse, minus(gain, 6), shown)
            cells = [cell(r, f"{number(call_rate(r), 2)} ({figure(r, 'p999_ns')})") for r in both]
            table.rows.append([work, name, *cells, shown])
            seen += both
        for label, runs in ((f"{work}, 1 thread", one), (f"{work}, {THREADS} threads", many)):
            panel.add(label, {name: call_rate(run) for name, run in runs.items()})
    table.note += tail_note(seen)


def is_contender(s: Study, job: Job, name: str) -> bool:
    """A peer that is slower than both of PyTorch's modes decides no target."""
    own, *torch = (s.runs.run(who, job).get("ns_per_call") for who in (name, *TORCH_MODES))
    known = [time for time in torch if time]
    return name == DEVPOOL or not own or not known or own <= max(known)


def replays(s: Study, trace: str, raw: bool, by: str) -> dict[str, Run]:
    job = s.plain_job(trace, raw)
    return s.in_turns({name: (name, job) for name in s.pools}, by, partial(is_contender, s, job))


def judge_lead(
    target: Target, case: str, runs: dict[str, Run], peers: Iterable[str], factor: float
) -> str:
    """The speed-up over the fastest of the peers. Without all of them it can miss, but not meet.
    A peer that ran out of memory is behind."""
    theirs = [runs.get(name, Run()) for name in peers]
    fastest = min(filter(None, (run.get("ns_per_call") for run in theirs)), default=None)
    gain = ratio(fastest, runs[DEVPOOL].get("ns_per_call"))
    complete = all(run.finished or run.out_of_memory for run in theirs)
    margin = minus(gain, factor) if complete or (gain and gain < factor) else None
    return judge(target, case, runs[DEVPOOL], margin, number(gain, 2))


def speed(s: Study) -> None:
    for raw, streams, factor in ((False, "bound streams", 10), (True, "raw handles", 4)):
        over_torch = s.report.target(f"Warm replay on {streams}: {factor} times as fast as PyTorch")
        over_all = s.report.target(f"Warm replay on {streams}: ahead of every peer")
        panel = s.report.panel(f"Warm replay on {streams}: ns a call")
        table = s.report.table(
            f"Warm replay on {streams}",
            f"Nanoseconds per call, the median of {s.passes - 1} passes in the median round. The "
            "speed-ups are over the faster of PyTorch's modes, and over the fastest peer.",
            ["trace", *s.pools, "over PyTorch", "over all"],
        )
        seen: list[Run] = []
        for trace in s.traces:
            runs = replays(s, trace, raw, "ns_per_call")
            verdicts = [
                judge_lead(over_torch, trace, runs, TORCH_MODES, factor),
                judge_lead(over_all, trace, runs, CACHING_PEERS, 1),
            ]
            table.rows.append([trace, *map(with_tail, runs.values()), *verdicts])
            panel.add(trace, values(runs, "ns_per_call"))
            seen += runs.values()
        table.note += tail_note(seen)


def cold(s: Study) -> None:
    target = s.report.target("Cold pass: no slower than PyTorch's expandable segments")
    panel = s.report.panel("Cold pass: ms")
    table = s.report.table(
        "Cold pass",
        "Milliseconds for the first pass on an empty pool, in the median round. The speed-up is "
        "over expandable segments.",
        ["trace", *s.pools, "speed-up"],
    )
    for trace in s.traces:
        runs = replays(s, trace, False, "cold_pass_ns")
        times = values(runs, "cold_pass_ns", MS)
        gain = ratio(times.get(EXPANDABLE), times[DEVPOOL])
        verdict = judge(target, trace, runs[DEVPOOL], minus(gain, 1), number(gain, 2))
        cells = [figure(run, "cold_pass_ns", MS, 1) for run in runs.values()]
        table.rows.append([trace, *cells, verdict])
        panel.add(trace, times)


def pinned(s: Study) -> None:
    target = s.report.target("Pinned memory grows twice as fast as with cudaHostAlloc")
    table = s.report.table(
        "Pinned growth",
        "GiB a second, for allocations from an empty `pinned` pool with nothing freed meanwhile.",
        ["blocks", DEVPOOL, HOST_ALLOC, "speed-up"],
    )
    names = (DEVPOOL, HOST_ALLOC)
    for name in names:  # What a process does only once is not growth.
        s.runs.run(name, Job(growth_trace(4 * KIB, 1), pinned=True))
    for size, blocks in ((512 * MIB, 1), (16 * MIB, 32), (MIB, 256)):
        job = Job(growth_trace(size, blocks), pinned=True)
        runs = s.in_turns({name: (name, job) for name in names})
        rates = [ratio(size / 2**30 * 1e9, runs[name].get("ns_per_call")) for name in names]
        gain = None if runs[DEVPOOL].get("pageable") else ratio(*rates)
        label = f"{blocks} of {size // MIB} MiB"
        cells = [cell(runs[name], number(rate, 2)) for name, rate in zip(names, rates, strict=True)]
        verdict = judge(target, label, runs[DEVPOOL], minus(gain, 2), number(gain, 2))
        table.rows.append([label, *cells, verdict])


def scaling_rows(s: Study) -> list[dict[str, Any]]:
    """For each case, the round in which the ratio of the times was the median."""
    cases: dict[str, list[dict[str, Any]]] = {}
    for n in range(s.rounds):
        run = s.runs.run(SCALING, Job("", round=n))
        for row in run.figures.get("rows", []):
            cases.setdefault(row["case"], []).append(row)
        if not run.finished:
            break
    for rows in cases.values():
        rows.sort(key=lambda row: ratio(row["median_ns"][1], row["median_ns"][0]) or 0)
        s.rounds_made.add(len(rows))
    return [rows[len(rows) // 2] for rows in cases.values()]


def scaling(s: Study) -> None:
    targets = {
        "median_ns": s.report.target(
            "Ten times the blocks, streams or threads: at most twice the time per call"
        ),
        "metadata_bytes": s.report.target(
            "Ten times the blocks, streams or threads: at most twice the metadata"
        ),
    }
    table = s.report.table(
        "Scaling",
        "devpool with few and with many, from `bench/scaling`. Times are nanoseconds for a single "
        "call, less the cost of reading the clock, with the 99.9th percentile in brackets. "
        "Metadata is in bytes for each live block.",
        ["case", "time, few", "time, many", "ratio", "metadata, few", "metadata, many", "ratio"],
    )
    rows = scaling_rows(s)
    for row in rows:
        verdicts = []
        for key, target in targets.items():
            growth = ratio(row[key][1], row[key][0])
            verdicts.append(judge(target, row["case"], Run(), minus(2, growth), number(growth, 2)))
        times = [f"{number(row['median_ns'][i])} ({number(row['p999_ns'][i])})" for i in (0, 1)]
        sizes = [number(size) for size in row["metadata_bytes"]]
        table.rows.append([row["case"], *times, verdicts[0], *sizes, verdicts[1]])
    if rows:
        table.note += f" Reading the clock took {number(rows[0]['clock_ns'])} ns."
    for target in targets.values():
        for missing in range(len(rows), SCALING_CASES):
            target.mark(f"case {missing + 1}", None, "")


def malloc(s: Study) -> None:
    table = s.report.table(
        "Against cudaMalloc",
        "Nanoseconds per call. cudaMalloc caches nothing, so it makes one pass.",
        ["trace", MALLOC, "devpool, cold", "devpool, warm"],
    )
    for trace, path in s.traces.items():
        theirs, ours = s.runs.run(MALLOC, Job(path)), s.plain(DEVPOOL, trace)
        cells = [figure(ours, key, digits=1) for key in ("cold_ns_per_call", "ns_per_call")]
        table.rows.append([trace, figure(theirs, "ns_per_call"), *cells])
