"""The whole machine in `devpool stats` and `top`, with a stand-in for NVML."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import unicodedata

import pytest
from command import BUILD, MIB, NASTY, devpool, environment, eventually

GIB = 1 << 30
NVML = BUILD / "tests/view/.libs"
UNSEEN = 5_000_000  # above any pid


class Machine:
    """NVML's GPU 1 is sim:0, and its GPU 0 is sim:1."""

    def __init__(self, host):
        self.host, self.listed, self.others = host, [], []

    def put(self, pid, gpu, size, kind="C"):
        self.listed.append(f"{kind} {gpu} {pid} {size}")

    def start_other(self, *words, **how):
        script = [sys.executable, "-c", "print(); input()", *words]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.others.append(subprocess.Popen(script, **pipes, **how))
        self.others[-1].stdout.readline()
        return self.others[-1].pid

    @property
    def variables(self):
        listed, directory = " ".join(self.listed), str(self.host.directory)
        return {"LD_LIBRARY_PATH": str(NVML), "NVML_PROCESSES": listed, "DEVPOOL_DIR": directory}

    def run(self, *args, **variables):
        return devpool(*args, **self.variables | variables)

    def pids(self, *flags):
        """Of the rows in the table of processes."""
        table = self.run("stats", *flags).out.partition("COMMAND\n")[2].partition("\n\n")[0]
        return [int(line.split()[0]) for line in table.splitlines()]


@pytest.fixture
def machine(host):
    if not (NVML / "libnvidia-ml.so.1").exists():
        pytest.skip("`make check` builds the stand-in for NVML")
    made = Machine(host)
    yield made
    for other in made.others:
        other.kill()
        other.communicate()


@pytest.fixture
def crowd(machine):
    """Two processes that use devpool, and one that does not."""
    group = {"DEVPOOL_GROUP": "vision-research", "DEVPOOL_GROUP_GPU_LIMIT": "40G"}
    small = machine.host.start(**group, SLURM_JOB_ID="12345678").do("push kv", f"weights {GIB}")
    other = machine.start_other("--model", "大模型" * 30, NASTY, "the-end")
    large = machine.host.start("sim:1", DEVPOOL_SIM_CARDS="2").do(f"weights {9 * GIB}", "upload 9")
    machine.put(small.pid, 1, GIB + 500 * MIB)
    machine.put(other, 1, 5 * GIB)
    machine.put(large.pid, 0, 10 * GIB)
    return small.pid, other, large.pid


def test_the_gpus_come_first_and_every_process_follows(machine, crowd):
    small, other, large = crowd
    machine.put(other, 1, 5 * GIB, "G")
    machine.put(UNSEEN, 0, 2**64 - 1, "G")
    report = machine.run("stats", "--json").json
    sizes = [[gpu[f"{key}_bytes"] for key in ("total", "used", "free")] for gpu in report["gpus"]]
    assert sizes[1:] == [[80 * GIB, 60 * GIB, 19.5 * GIB], [None] * 3]
    assert [gpu["error"] for gpu in report["gpus"]] == [None, None, "GPU is lost"]
    assert {process["pid"] for process in report["processes"]} == {small, large}
    seen, unseen = report["other_processes"]
    assert (seen["pid"], seen["uid"], seen["stopped"]) == (other, os.getuid(), False)
    assert [(use["index"], use["used_bytes"]) for use in seen["gpus"]] == [(1, 5 * GIB)]
    assert seen["command"].startswith(f"{sys.executable} -c print(); input() --model ")
    assert (unseen["user"], unseen["command"], unseen["gpus"][0]["used_bytes"]) == (None,) * 3

    text = machine.run("stats").out
    assert re.match(
        r"GPU .*\n.*\n +1 +NVIDIA H100.* 80 GiB +60 GiB +19.50 GiB +97% +\[#{15}\.", text
    )
    assert re.search(rf"{small} +\S+ +1 +1.49 GiB +1 GiB +40 GiB +\d+s +vision-research", text)
    assert re.search(r"12345678 +puppet sim:0\n", text) and re.search(r"40 GiB +GPU 1\n", text)
    assert re.search(rf"{UNSEEN} +- +0 +- .*not visible", text) and "GPU is lost" in text
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\ufffd]", text)
    assert re.search(r"--model [大模型]+\+\n", text)
    assert [machine.pids(pid) for pid in (small, other)] == [[small], [other]]
    assert "no process '1'" in machine.run("stats", 1, status=2).err


def test_the_age_is_the_process_s_and_a_stopped_one_is_marked(machine):
    began = time.monotonic()
    pid = machine.start_other()
    machine.put(pid, 0, GIB)
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    time.sleep(0.3)
    (process,) = machine.run("stats", "--json").json["other_processes"]
    assert 250 <= process["running_ms"] <= 1000 * (time.monotonic() - began) + 50
    assert " stopped " in machine.run("stats").out


def test_a_process_that_waits_for_memory_is_marked(host):
    group = {"DEVPOOL_GROUP": "team", "DEVPOOL_GROUP_GPU_LIMIT": "100M"}
    holder = host.start(**group).do(f"weights {80 * MIB}")
    waiter = host.start(**group, DEVPOOL_WAIT="1m")
    waiter.process.stdin.write(f"weights {40 * MIB}\n".encode())
    waiter.process.stdin.flush()
    eventually(lambda: re.search(rf"{waiter.pid} .* waiting ", host.run("stats").out))
    holder.do("free")
    assert waiter.process.stdout.readline() == b"0\n"
    assert "waiting" not in host.run("stats").out.partition("\n")[2]


def test_filters_and_orders(machine, crowd):
    small, other, large = crowd
    assert machine.pids() == sorted(crowd)
    assert machine.pids("--sort", "memory") == [large, other, small]
    assert machine.pids("--sort", "Memory", "--reverse") == [small, other, large]
    assert machine.pids("--sort", "group") == [small, large, other]
    assert machine.pids("--sort", "device", "--reverse") == [small, other, large]
    assert machine.pids("--group", "vision-research") == [small]
    for device in ("0", "GPU:0", "cuda:0", "sim-00000000-0000-0000-0000-000000000001"):
        assert machine.pids("--device", device) == [large]
    assert machine.pids("--user", os.getuid(), "--device", 1) == sorted([small, other])
    assert "No process that matches" in machine.run("stats", "--user", "no-such-user").out
    report = machine.run("stats", "--json", "--device", 0).json
    assert [len(report[key]) for key in ("gpus", "processes", "other_processes", "groups")] == [
        *(1, 1, 0, 0)
    ]
    assert "not '0,1'" in devpool("top", "--device", "0,1", status=2).err
    assert "not 'size'" in devpool("top", "--sort", "size", status=2).err
    assert "by label" in devpool("stats", "--prometheus", "--user", "a", status=2).err


def test_limit_and_trim_take_the_number_in_the_gpu_column(machine, crowd):
    small = crowd[0]
    scopes = machine.run("limit", small, "3G", "--device", 1, "--json").json["scopes"]
    assert {scope["scope"]: scope["limit_bytes"] for scope in scopes}["sim:0"] == 3 * GIB
    limit = ("limit", "--group", "vision-research", "2G", "--device")
    assert machine.run(*limit, 1, "--json").json["groups"][0]["limit_bytes"] == 2 * GIB
    assert "no member" in machine.run(*limit, 0, status=2).err
    for number, cause in ((0, "does not use"), (2, "GPU is lost"), (3, "lists the GPUs")):
        assert cause in machine.run("trim", small, "--device", number, status=2).err
    assert "mismatch" in machine.run(*limit, 1, status=2, NVML_INIT_ERROR="18").err


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_other_users(machine, crowd):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=60001) as theirs:
        machine.put(theirs.pid, 0, MIB)
        assert machine.pids("--user", 60001) == [theirs.pid]
        assert machine.pids("--user", "root") == sorted(crowd)
        assert machine.pids("--sort", "user")[0] == theirs.pid


def test_devpool_s_own_figures_do_not_need_nvml(machine, crowd):
    text = machine.run("stats", "--device", "sim:1", NVML_INIT_ERROR="18").out
    assert text.startswith("No GPU is shown: NVML: Driver/library version mismatch")
    assert re.search(rf"{crowd[2]} +\S+ +sim:1 +9 GiB", text) and "vision" not in text


class Terminal:
    """`top` in a real terminal emulator, on a server of the test's own."""

    def __init__(self, socket):
        self.prefix = ["tmux", "-u", "-f", "/dev/null", "-S", socket]

    def tmux(self, *words, **how):
        return subprocess.check_output([*self.prefix, *words], text=True, **how)

    def after(self, keys, wanted):
        """The screen's lines, once they match."""
        self.tmux("send-keys", *keys.split())
        eventually(lambda: re.search(wanted, self.tmux("capture-pane", "-p"), re.S))
        return self.tmux("capture-pane", "-p").splitlines()


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is not installed")
def test_top_fits_80_columns_and_scrolls(machine, crowd, tmp_path_factory):
    small, other, large = crowd
    for i in range(100):
        machine.put(UNSEEN + i, 0, (100 - i) * MIB)
    terminal = Terminal(tmp_path_factory.mktemp("tmux") / "s")
    top = f"{shlex.quote(str(BUILD / 'devpool'))} top --interval 1h; echo status $?; read line"
    terminal.tmux("new", "-d", "-x80", "-y24", top, env=environment(**machine.variables))
    try:
        lines = terminal.after("", "103 processes, by memory.*q: quit")
        assert " ".join(lines[6].split()) == "PID USER GPU USED LIVE LIMIT AGE GROUP JOB COMMAND"
        assert [int(line.split()[0]) for line in lines[7:10]] == [large, other, small]
        assert re.search(r"1.5G +1.0G +40.0G +\d+s vision-\S* +12345678 +puppet sim:0$", lines[9])
        lines = terminal.after("Right " * 6, "大模型\\S*\\+\n")
        assert sum(1 + (unicodedata.east_asian_width(c) == "W") for c in lines[8]) in (79, 80)
        terminal.after("Right " * 60, "the-end\n")

        lines = terminal.after("Left " * 60 + "NPage", f"COMMAND\n{UNSEEN + 13} ")
        assert "H100" in lines[3] and re.match(r"\d+ below", lines[-1])
        terminal.after("Down", f"COMMAND\n{UNSEEN + 14} ")
        lines = terminal.after("End", "PEAK RESERVED.*FAILS\n.*UPLOADS.* kv\n0 below")
        assert not any(line.endswith("+") for line in lines[-12:])
        terminal.after("Home r", f"reversed.*COMMAND\n{UNSEEN + 99} ")
        terminal.after("r s s", f"by group\n.*COMMAND\n *{small} ")
        terminal.after("d d", "2 processes, by group, device 1\n")
        terminal.after("g", "1 process, by group, group vision-research, device 1\n")
        terminal.tmux("resize-window", "-x30", "-y5")
        terminal.after("", "^devpool top[^\n]*\nGPU")
        terminal.after("q", "status 0")
    finally:
        terminal.tmux("kill-server")
