"""What is measured, and the targets that it is held to. Each section makes one table."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from measure import Bench, Job, Run, ratio, write_pair_trace
from report import NOT_MEASURED, Report, Target, number
from workers import ASYNC, DEVPOOL, EXPANDABLE, MALLOC, PYTORCH, SIMULATED

POOLS = (DEVPOOL, PYTORCH, EXPANDABLE, ASYNC)
LIMIT_STEPS = (1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4)
LIMIT_PASSES = 2
BUSY_US = 50
MANY_STREAMS = "serve_streams"
MANY_STREAMS_RATIO = 1.35
MS = 1e-6


@dataclass
class Study:
    bench: Bench
    report: Report
    traces: dict[str, str]  # paths by name
    passes: int
    busy_passes: int
    rounds: int

    def plain(self, allocator: str, trace: str, raw: bool = False) -> Run:
        return self.bench.run(allocator, Job(self.traces[trace], self.passes, raw=raw))

    def in_turns(self, jobs: dict[str, tuple[str, Job]]) -> dict[str, Run]:
        """Each job's median round. The jobs take turns, since a machine's speed drifts."""
        rounds = [
            {key: self.bench.run(who, replace(job, round=n)) for key, (who, job) in jobs.items()}
            for n in range(self.rounds)
        ]
        return {key: median([runs[key] for runs in rounds]) for key in jobs}

    def limited(self, allocator: str, trace: str, limit: float) -> Run:
        return self.bench.run(allocator, Job(self.traces[trace], LIMIT_PASSES, limit))

    def tightest(self, allocator: str, trace: str) -> tuple[float | None, str]:
        """The first step that finishes, and its cell. Fitting is not monotonic, so no bisection."""
        for limit in LIMIT_STEPS:
            run = self.limited(allocator, trace, limit)
            if run.finished:
                return limit, f"{limit:g}"
            if not run.out_of_memory:
                return None, cell(run, "")
        return None, f"above {LIMIT_STEPS[-1]:g}"


def median(runs: list[Run]) -> Run:
    """A failure in any round counts."""
    failed = [run for run in runs if run.finished is False]
    timed = sorted((run for run in runs if run.finished), key=lambda r: r.figures["ns_per_call"])
    return failed[0] if failed else timed[len(timed) // 2] if timed else Run()


def cell(run: Run, shown: str) -> str:
    if run.finished is None:
        return NOT_MEASURED
    return shown if run.finished else "out of memory" if run.out_of_memory else "failed"


def figure(run: Run, key: str, scale: float = 1, digits: int = 0) -> str:
    return cell(run, number(run.get(key, scale), digits))


def reserved(run: Run) -> str:
    return cell(run, number(run.reserved_ratio, 3))


def judge(target: Target, case: str, ours: Run, margin: float | None, shown: str) -> str:
    """Met if the margin is not negative. A run of ours that failed is a miss."""
    met = False if ours.finished is False else None if margin is None else margin >= 0
    return target.mark(case, met, shown)


def minus(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a - b


def speed(s: Study) -> None:
    for raw, streams, factor in ((False, "bound streams", 6), (True, "raw handles", 3)):
        target = s.report.target(f"Warm replay on {streams}: {factor} times as fast as PyTorch")
        table = s.report.table(
            f"Warm replay on {streams}",
            f"Nanoseconds per call, the median of {s.passes - 1} passes in the median of "
            f"{s.rounds} rounds. The speed-up is over the faster of PyTorch's modes.",
            ["trace", *POOLS, "speed-up"],
        )
        for trace in s.traces:
            job = Job(s.traces[trace], s.passes, raw=raw)
            runs = s.in_turns({name: (name, job) for name in POOLS})
            theirs = [t for name in (PYTORCH, EXPANDABLE) if (t := runs[name].get("ns_per_call"))]
            gain = ratio(min(theirs, default=None), runs[DEVPOOL].get("ns_per_call"))
            cells = [figure(run, "ns_per_call", digits=1) for run in runs.values()]
            verdict = judge(target, trace, runs[DEVPOOL], minus(gain, factor), number(gain, 1))
            table.rows.append([trace, *cells, verdict])


def cold(s: Study) -> None:
    table = s.report.table(
        "Cold pass", "Milliseconds for the first pass on an empty pool.", ["trace", *POOLS]
    )
    for trace in s.traces:
        cells = [figure(s.plain(name, trace), "cold_pass_ns", MS, 1) for name in POOLS]
        table.rows.append([trace, *cells])


def mark_many_streams(s: Study, text: str, run: Run) -> None:
    target = s.report.target(f"{MANY_STREAMS}, {text}: at most {MANY_STREAMS_RATIO} of peak live")
    judge(target, MANY_STREAMS, run, minus(MANY_STREAMS_RATIO, run.reserved_ratio), "")


def memory(s: Study) -> None:
    target = s.report.target("No limit: reserved over live at most 0.02 above expandable segments")
    table = s.report.table(
        "Memory with no limit",
        f"Peak reserved over peak live, over {s.passes} passes.",
        ["trace", "peak live, MiB", *POOLS, "devpool on raw handles", "above expandable"],
    )
    for trace in s.traces:
        runs = {name: s.plain(name, trace) for name in POOLS}
        ours = runs[DEVPOOL]
        above = minus(ours.reserved_ratio, runs[EXPANDABLE].reserved_ratio)
        table.rows.append(
            [
                trace,
                figure(ours, "peak_live_bytes", 2**-20),
                *map(reserved, runs.values()),
                reserved(s.plain(DEVPOOL, trace, raw=True)),
                judge(target, trace, ours, minus(0.02, above), number(above, 3)),
            ]
        )
        if trace == MANY_STREAMS:
            mark_many_streams(s, "idle, no limit", ours)


def pair(s: Study) -> None:
    target = s.report.target("Hot pair on a bound stream: 12 times as fast as cudaMallocAsync")
    table = s.report.table(
        "Hot pair",
        "Nanoseconds to allocate and free one block on a created stream. The speed-up is over "
        "cudaMallocAsync.",
        ["size", *POOLS, "devpool on a raw handle", "speed-up"],
    )
    for label, size in (("4 KiB", 4 << 10), ("4 MiB", 4 << 20)):
        job = Job(write_pair_trace(s.bench.scratch, size, 10_000), passes=10)
        jobs = {name: (name, job) for name in POOLS}
        runs = s.in_turns(jobs | {"raw": (DEVPOOL, replace(job, raw=True))})
        gain = ratio(runs[ASYNC].get("ns_per_call"), runs[DEVPOOL].get("ns_per_call"))
        cells = [figure(run, "ns_per_call", 2, 1) for run in runs.values()]
        verdict = judge(target, label, runs[DEVPOOL], minus(gain, 12), number(gain, 1))
        table.rows.append([label, *cells, verdict])


def time_and_moves(run: Run) -> str:
    return cell(run, f"{figure(run, 'pass_ns', MS, 1)} ms, {figure(run, 'page_moves')} moves")


def limits(s: Study) -> None:
    target = s.report.target("Every trace finishes under 1.05 of peak live")
    table = s.report.table(
        "devpool under a limit",
        f"Limits are multiples of peak live. The time of a warm pass, and the page moves of "
        f"{LIMIT_PASSES} passes.",
        ["trace", "1.05", "1.02", "1.01"],
    )
    for trace in s.traces:
        loose, *tight = (s.limited(DEVPOOL, trace, limit) for limit in (1.05, 1.02, 1.01))
        verdict = target.mark(trace, loose.finished, time_and_moves(loose))
        table.rows.append([trace, verdict, *map(time_and_moves, tight)])


def sim(s: Study) -> None:
    target = s.report.target(
        "Single-stream traces: simulated peak reserved within 1% of the card's"
    )
    table = s.report.table(
        "Simulated against real",
        "Peak reserved MiB with no limit.",
        ["trace", "real", "simulated", "difference, %"],
    )
    for trace in s.traces:
        real, model = s.plain(DEVPOOL, trace), s.plain(SIMULATED, trace)
        share = ratio(model.get("peak_reserved_bytes"), real.get("peak_reserved_bytes"))
        error = None if share is None else 100 * abs(share - 1)
        shown = number(error, 2)
        if real.get("stream_count") in (1, None):
            shown = judge(target, trace, model, minus(1, error), shown)
        sizes = [figure(run, "peak_reserved_bytes", 2**-20) for run in (real, model)]
        table.rows.append([trace, *sizes, shown])


def verify(s: Study) -> None:
    target = s.report.target("Every trace verifies")
    table = s.report.table(
        "Verified replay",
        "Milliseconds for one pass in which each block is filled and checked, with no other work.",
        ["trace", DEVPOOL],
    )
    for trace, path in s.traces.items():
        run = s.bench.run(DEVPOOL, Job(path, verify=True))
        table.rows.append([trace, target.mark(trace, run.finished, figure(run, "pass_ns", MS))])


def busy(s: Study) -> None:
    in_flight = s.report.target("Every trace verifies with kernels in flight")
    fits = s.report.target("Every trace verifies, busy, under 1.02 of peak live")
    table = s.report.table(
        "Busy and verified",
        f"Each allocation is followed by {BUSY_US} µs of kernel work, and each block is filled and "
        f"checked. Milliseconds for a {'cold' if s.busy_passes == 1 else 'warm'} pass. Expandable "
        "segments run under their own tightest limit.",
        [
            "trace",
            "no limit",
            "reserved over live",
            "under 1.02",
            "page moves",
            "host waits",
            EXPANDABLE,
            "its limit",
        ],
    )
    for trace, path in s.traces.items():
        job = Job(path, s.busy_passes, verify=True, busy_us=BUSY_US)
        free = s.bench.run(DEVPOOL, job)
        tight = s.bench.run(DEVPOOL, replace(job, limit_ratio=1.02))
        limit, shown_limit = s.tightest(EXPANDABLE, trace)
        theirs = s.bench.run(EXPANDABLE, replace(job, limit_ratio=limit)) if limit else Run()
        table.rows.append(
            [
                trace,
                in_flight.mark(trace, free.finished, figure(free, "pass_ns", MS)),
                reserved(free),
                fits.mark(trace, tight.finished, figure(tight, "pass_ns", MS)),
                figure(tight, "page_moves"),
                figure(tight, "host_waits"),
                figure(theirs, "pass_ns", MS),
                shown_limit,
            ]
        )
    if MANY_STREAMS in s.traces:
        # A pool can go on growing after its first pass.
        job = Job(s.traces[MANY_STREAMS], max(3, s.busy_passes), busy_us=BUSY_US)
        run = s.bench.run(DEVPOOL, job)
        mark_many_streams(s, "busy, no limit", run)
        table.note += (
            f" Over {job.passes} busy passes with no limit, {MANY_STREAMS} reserves "
            f"{reserved(run)} of its peak live bytes."
        )


def tightest(s: Study) -> None:
    steps = ", ".join(f"{limit:g}" for limit in LIMIT_STEPS)
    table = s.report.table(
        "Tightest limit",
        f"The lowest multiple of peak live under which {LIMIT_PASSES} passes finish, of: {steps}.",
        ["trace", *POOLS],
    )
    for trace in s.traces:
        table.rows.append([trace, *(s.tightest(name, trace)[1] for name in POOLS)])


def malloc(s: Study) -> None:
    table = s.report.table(
        "Against cudaMalloc",
        "Nanoseconds per call. cudaMalloc caches nothing, so it makes one pass.",
        ["trace", MALLOC, "devpool, cold", "devpool, warm"],
    )
    for trace, path in s.traces.items():
        theirs, ours = s.bench.run(MALLOC, Job(path)), s.plain(DEVPOOL, trace)
        cells = [figure(ours, key, digits=1) for key in ("cold_ns_per_call", "ns_per_call")]
        table.rows.append([trace, figure(theirs, "ns_per_call"), *cells])


# Those with targets come first, in case time runs out.
SECTIONS: dict[str, Callable[[Study], None]] = {
    section.__name__: section
    for section in (speed, cold, memory, pair, limits, sim, verify, busy, malloc, tightest)
}
