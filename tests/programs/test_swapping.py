"""Unmodified programs on a real card, under `devpool run --swap` and `--overflow`.

The programs in swap_jobs hold 768 MiB each, and answer a line with a line. Nothing else may be
using the card. TEST_SWAPS lowers the count of swaps. With -s, the tests print their figures.
"""

import contextlib
import os
import queue
import subprocess
import sys
import threading
import time

import pytest
from launch import BUILD, HERE, PYTHON, has_gpu, needs

sys.path.append(str(HERE.parent / "preload"))

from shimmed import DEVPOOL, MIB, Nvml, Talker, needs_plain_shim, process_stats

pytestmark = needs_plain_shim

SWAPS = int(os.environ.get("TEST_SWAPS", 200))
HELD = 768 * MIB
# Room for two programs with their libraries' workspaces, and never for three.
LIMIT = 3 * HELD - 64 * MIB
# What the driver may take by itself, such as page tables.
DRIFT = 64 * MIB
PATIENCE = 120
SWAPPING = (DEVPOOL, "run", "--swap", "--group", "test", "--limit", LIMIT)

JOBS = HERE / "swap_jobs"
BINARY = BUILD / "tests/programs/swap_jobs/with_runtime"
# The flags of `devpool run`, and the command.
PROGRAMS = {
    "torch": ((), (PYTHON, JOBS / "with_torch.py")),
    "compiled": (("--torch",), (PYTHON, JOBS / "with_torch.py", "compiled")),
    "cupy": ((), (PYTHON, JOBS / "with_cupy.py")),
    "jax": ((), (PYTHON, JOBS / "with_jax.py")),
    "nvcc": ((), (BINARY,)),
}


class Job(Talker):
    """It may be told many lines ahead, and no wait for it is endless."""

    def __init__(self, *command):
        super().__init__(*command)
        self.lines = queue.Queue()
        threading.Thread(target=self.listen, daemon=True).start()

    def listen(self):
        with self.process.stdout:
            for line in self.process.stdout:
                self.lines.put(line.strip())
        self.lines.put(None)

    def hear(self, seconds=PATIENCE):
        try:
            line = self.lines.get(timeout=seconds)
        except queue.Empty:
            show_stats()
            pytest.fail(f"no answer in {seconds} s from {self.process.args}")
        assert line is not None, f"status {self.process.wait(PATIENCE)} from {self.process.args}"
        return line

    def ready(self, seconds=PATIENCE):
        assert self.hear(seconds) == "ready"
        return self

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0, self.process.args

    def swap(self):
        return process_stats(self.pid)["swap"]

    def pools(self, figure):
        pools = process_stats(self.pid)["pools"]
        return sum(pool[figure] for pool in pools if pool["device"] == "gpu:0")


@pytest.fixture
def start(tmp_path, monkeypatch):
    if not has_gpu():
        pytest.skip("there is no GPU")
    if not BINARY.exists():
        pytest.skip("this build has no nvcc")
    cache = os.environ.get("DEVPOOL_CACHE_DIR", BUILD / "tests/torch/cache")
    for name in list(os.environ):
        if name.startswith(("DEVPOOL_", "CUDA_DEVICE_MEMORY_LIMIT")) and name != "DEVPOOL_LOG":
            monkeypatch.delenv(name)
    (tmp_path / "shm").mkdir()
    variables = {
        "BUILD_DIR": BUILD,
        "DEVPOOL_CACHE_DIR": cache,
        "DEVPOOL_DIR": tmp_path / "shm",
        "TORCHINDUCTOR_COMPILE_THREADS": 1,
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # or JAX would take most of the limit
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("PYTHONPATH", str(HERE.parents[1] / "python"), prepend=os.pathsep)
    jobs = []

    def start_one(*command):
        jobs.append(Job(*command))
        return jobs[-1]

    yield start_one
    for job in jobs:
        job.process.kill()
    for job in jobs:
        job.process.wait(PATIENCE)


def command(*arguments):
    subprocess.run([DEVPOOL, *map(str, arguments)], check=True, timeout=PATIENCE)


def show_stats():
    command("stats")


def ask_all(jobs, line):
    for job in jobs.values():
        job.tell(line)
    return {name: job.hear() for name, job in jobs.items()}


def alone(start, rounds):
    """The binary's answers to so many rounds, without devpool."""
    job = start(BINARY).ready()
    answers = [job.ask("round") for _ in range(rounds)]
    job.finish()
    return answers


@contextlib.contextmanager
def sampling(nvml):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(nvml.used_by_all())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def test_five_frameworks_share_a_limit_that_holds_two(start):
    needs("cupy", "jax", "triton")
    nvml = Nvml()
    # Three of the five are away when a round begins. Turns that end within it add more swaps.
    rounds = SWAPS // 3 + 1
    natives = {name: start(*program) for name, (_, program) in PROGRAMS.items()}
    for job in natives.values():
        job.ready()
    expected = [ask_all(natives, "round") for _ in range(rounds)]
    dumps = ask_all(natives, "dump")
    most_for_contexts = nvml.used_by_all() - len(natives) * HELD
    for job in natives.values():
        job.finish()

    jobs = {
        name: start(*SWAPPING, "--turn", "20ms", *flags, "--", *program)
        for name, (flags, program) in PROGRAMS.items()
    }
    for job in jobs.values():
        job.ready()
    with sampling(nvml) as samples:
        for number, answers in enumerate(expected):
            assert ask_all(jobs, "round") == answers, f"round {number}"
        assert ask_all(jobs, "dump") == dumps
    show_stats()
    swaps = {name: job.swap()["swaps_in"] for name, job in jobs.items()}

    for job in jobs.values():
        command("sleep", job.pid)
    assert not any(job.pools("reserved_bytes") for job in jobs.values())
    contexts = nvml.used_by_all()
    peak = max(samples) - contexts
    print(f"{sum(swaps.values())} swaps: {swaps}. The contexts take {contexts // MIB} MiB.")
    print(f"The rest is at most {peak // MIB} MiB of {LIMIT // MIB}, in {len(samples)} samples.")
    assert sum(swaps.values()) >= SWAPS and all(swaps.values())
    assert contexts <= most_for_contexts + DRIFT
    assert 2 * HELD - DRIFT <= peak <= LIMIT + DRIFT
    for job in jobs.values():
        command("wake", job.pid)
        job.finish()


def test_programs_that_map_their_own_memory_take_turns(start, monkeypatch):
    """JAX takes three quarters of the limit at once, as it does by default."""
    needs("jax")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    programs = {name: PROGRAMS[name][1] for name in ("torch", "jax")}
    natives = {name: start(*program) for name, program in programs.items()}
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    jobs = {name: start(*SWAPPING, "--", *program) for name, program in programs.items()}
    for job in (*natives.values(), *jobs.values()):
        job.ready()
    for line in ("round", "round", "round", "dump"):
        for name, job in jobs.items():
            assert job.ask(line) == natives[name].ask(line)
    show_stats()
    for job in jobs.values():
        assert job.swap()["swaps_in"] >= 3 and not job.swap()["fixed_bytes"]
    for job in (*natives.values(), *jobs.values()):
        job.finish()


def test_a_busy_program_sleeps_and_wakes_from_outside(start):
    times, ahead = 3, 12
    expected = alone(start, times * (ahead + 1))
    nvml, job, answers = Nvml(), start(DEVPOOL, "run", "--swap", "--", BINARY).ready(), []
    for _ in range(times):
        for _ in range(ahead):
            job.tell("round")
        answers.append(job.hear())
        awake = nvml.used_by_all()
        command("sleep", job.pid)
        assert job.swap()["away_bytes"] >= HELD
        assert awake - nvml.used_by_all() >= HELD - DRIFT
        job.tell("round")
        time.sleep(0.6)
        assert job.lines.qsize() < ahead, "it ran while it was held"
        command("wake", job.pid)
        assert job.swap()["away_bytes"] == 0
        answers += [job.hear() for _ in range(ahead)]
    assert answers == expected
    job.finish()


def test_a_member_whose_kernel_does_not_end_is_passed_over(start):
    (expected,) = alone(start, 1)
    spinning = start(*SWAPPING, "--", BINARY).ready()
    assert spinning.ask("spin") == "cudaSuccess"
    # The spinning one has now been idle for longer, so it is asked first.
    idle = start(*SWAPPING, "--", BINARY).ready()
    began = time.monotonic()
    third = start(*SWAPPING, "--", BINARY).ready(15)
    print(f"The third started in {time.monotonic() - began:.1f} s.")
    assert spinning.swap()["swaps_out"] == 0 < idle.swap()["swaps_out"]
    assert spinning.ask("stop") == "cudaSuccess"
    jobs = {"spinning": spinning, "idle": idle, "third": third}
    assert ask_all(jobs, "round") == dict.fromkeys(jobs, expected)
    for job in jobs.values():
        job.finish()


def test_legacy_ipc_gets_a_message_that_names_the_flag(start, capfd):
    (expected,) = alone(start, 1)
    job = start(DEVPOOL, "run", "--swap", "--", BINARY).ready()
    capfd.readouterr()
    assert job.ask("ipc") != "cudaSuccess"
    assert "--swap" in capfd.readouterr().err
    assert job.ask("round") == expected
    job.finish()


def test_lasting_blocks_return_from_overflow_by_themselves(start):
    expected, limit = alone(start, 2), HELD * 3 // 2
    job = start(DEVPOOL, "run", "--limit", limit, "--overflow", "2G", "--", BINARY, "crowded")
    assert job.ready().ask("round") == expected[0]
    assert job.pools("overflow_bytes") >= 2 * HELD - limit
    assert job.ask("drop") == "cudaSuccess"
    began = time.monotonic()
    while left := job.pools("host_bytes"):
        assert time.monotonic() - began < 5, f"{left // MIB} MiB are still on the host"
        time.sleep(0.05)
    print(f"They returned in {time.monotonic() - began:.1f} s.")
    assert job.ask("round") == expected[1]
    assert HELD <= job.pools("reserved_bytes") <= job.pools("peak_reserved_bytes") <= limit
    job.finish()


def test_triton_runs_on_memory_that_has_overflowed(start):
    needs("triton")
    # Some tensors are on the card and some on the host, and the limit falls inside one.
    flags = "--limit", "224M", "--overflow", "1G"
    job = start(DEVPOOL, "run", *flags, "--", PYTHON, JOBS / "with_triton.py")
    assert job.hear() == "8 right"
    assert job.pools("overflow_bytes") >= 256 * MIB
    job.finish()
