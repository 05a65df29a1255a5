"""The sections on memory, limits and correctness."""

from dataclasses import replace

from measure import Job, Run, ratio
from report import number
from study import MS, Study, cell, figure, judge, minus
from workers import CUB, DEVPOOL, EXPANDABLE, SIMULATED

LIMIT_STEPS = (1.005, 1.01, 1.02, 1.03, 1.05, 1.075, 1.1, 1.15, 1.2, 1.3, 1.4)
LIMIT_PASSES = 2
BUSY_US = 50
MANY_STREAMS = "serve_streams"
MANY_STREAMS_SLOWDOWN = 1.05


def limited(s: Study, allocator: str, trace: str, limit: float) -> Run:
    return s.runs.run(allocator, Job(s.traces[trace], LIMIT_PASSES, limit))


def tightest_step(s: Study, allocator: str, trace: str) -> tuple[float | None, str]:
    """The first step that finishes, and its cell. Fitting is not monotonic, so no bisection."""
    for limit in LIMIT_STEPS:
        run = limited(s, allocator, trace, limit)
        if run.finished:
            return limit, f"{limit:g}"
        if not run.out_of_memory:
            return None, cell(run, "")
    return None, f"above {LIMIT_STEPS[-1]:g}"


def reserved(run: Run) -> str:
    return cell(run, number(run.reserved_ratio, 3))


def memory(s: Study) -> None:
    target = s.report.target("No limit: reserved over live at most 0.02 above expandable segments")
    table = s.report.table(
        "Memory with no limit",
        f"Peak reserved over peak live, over {s.passes + 1} passes.",
        ["trace", "peak live, MiB", *s.pools, "devpool on raw handles", "above expandable"],
    )
    for trace in s.traces:
        runs = {name: s.plain(name, trace) for name in s.pools}
        ours = runs[DEVPOOL]
        above = minus(ours.reserved_ratio, s.plain(EXPANDABLE, trace).reserved_ratio)
        table.rows.append(
            [
                trace,
                figure(ours, "peak_live_bytes", 2**-20),
                *map(reserved, runs.values()),
                reserved(s.plain(DEVPOOL, trace, raw=True)),
                judge(target, trace, ours, minus(0.02, above), number(above, 3)),
            ]
        )


def fit(s: Study) -> None:
    target = s.report.target("Every trace finishes under 1.01 of peak live")
    table = s.report.table(
        "devpool under 1.01 of peak live",
        f"Milliseconds for a pass, and the page moves of {LIMIT_PASSES} passes, on an idle card.",
        ["trace", "peak reserved over peak live", "cold pass", "warm pass", "page moves"],
    )
    for trace in s.traces:
        run = limited(s, DEVPOOL, trace, 1.01)
        times = [figure(run, key, MS, 1) for key in ("cold_pass_ns", "pass_ns")]
        verdict = target.mark(trace, run.finished, reserved(run))
        table.rows.append([trace, verdict, *times, figure(run, "page_moves")])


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
        loose, *tight = (limited(s, DEVPOOL, trace, limit) for limit in (1.05, 1.02, 1.01))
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
        if real.get("simulated"):
            real, model = Run(), real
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
        run = s.runs.run(DEVPOOL, Job(path, verify=True))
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
        free = s.runs.run(DEVPOOL, job)
        tight = s.runs.run(DEVPOOL, replace(job, limit_ratio=1.02))
        limit, shown_limit = tightest_step(s, EXPANDABLE, trace)
        theirs = s.runs.run(EXPANDABLE, replace(job, limit_ratio=limit)) if limit else Run()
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


def overlap(s: Study) -> None:
    if MANY_STREAMS not in s.traces:
        return
    # A pool can go on growing after its first pass.
    job = Job(s.traces[MANY_STREAMS], max(3, s.busy_passes), busy_us=BUSY_US)
    ours, raw = (s.runs.run(DEVPOOL, replace(job, raw=raw)) for raw in (False, True))
    theirs = s.runs.run(EXPANDABLE, job)
    table = s.report.table(
        f"{MANY_STREAMS}, busy, with no limit",
        f"Each allocation is followed by {BUSY_US} µs of kernel work, for {job.passes} passes.",
        ["allocator", "warm pass, ms", "reserved over live", "stream waits"],
    )
    waits, quick, small = (
        s.report.target(f"{MANY_STREAMS}, busy: {text}")
        for text in (
            "no stream waits",
            f"at most {MANY_STREAMS_SLOWDOWN} times as long as expandable segments",
            "reserves no more than expandable segments",
        )
    )
    for name, run in ((DEVPOOL, ours), ("devpool on raw handles", raw)):
        slowdown = ratio(run.get("pass_ns"), theirs.get("pass_ns"))
        spare = minus(theirs.reserved_ratio, run.reserved_ratio)
        took = figure(run, "pass_ns", MS)
        table.rows.append(
            [
                name,
                judge(quick, name, run, minus(MANY_STREAMS_SLOWDOWN, slowdown), took),
                judge(small, name, run, spare, reserved(run)),
                judge(
                    waits, name, run, minus(0, run.get("stream_waits")), figure(run, "stream_waits")
                ),
            ]
        )
    table.rows.append([EXPANDABLE, figure(theirs, "pass_ns", MS), reserved(theirs), ""])


def tightest(s: Study) -> None:
    steps = ", ".join(f"{limit:g}" for limit in LIMIT_STEPS)
    pools = [name for name in s.pools if name != CUB]  # it takes no limit
    table = s.report.table(
        "Tightest limit",
        f"The lowest multiple of peak live under which {LIMIT_PASSES} passes finish, of: {steps}.",
        ["trace", *pools],
    )
    for trace in s.traces:
        table.rows.append([trace, *(tightest_step(s, name, trace)[1] for name in pools)])
