"""`devpool run` itself, with programs that do not use CUDA."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from shimmed import BUILD, DEVPOOL, ROOT, SHIM, needs_plain_shim, needs_shim, run

pytestmark = needs_plain_shim


def environment(*flags, command=DEVPOOL, **how):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    return json.loads(run(command, "run", *flags, sys.executable, "-Ic", show, **how).stdout)


def test_the_status_and_the_arguments_are_the_programs():
    done = run(
        DEVPOOL,
        "run",
        "sh",
        "-c",
        'cat; echo "$@"; exit 7',
        "-",
        "--limit",
        "a b",
        stdin="in ",
        status=7,
    )
    assert done.stdout == "in --limit a b\n"
    run(DEVPOOL, "run", "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)


@needs_shim
def test_a_program_without_cuda_notices_nothing(tmp_path):
    look = "ls /proc/$$/task | wc -l; ls /proc/$$/fd; grep Sig[CI] /proc/$$/status"
    done = run(DEVPOOL, "run", "--limit", "1G", "--trace", tmp_path / "job.csv", "sh", "-c", look)
    assert (done.stdout, done.stderr) == (run("sh", "-c", look).stdout, "")
    assert [path.name for path in tmp_path.rglob("*")] == ["shm"]


@needs_shim
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_sanitized_program_runs(sanitizer, tmp_path):
    run("cc", f"-fsanitize={sanitizer}", "-xc", "-", "-o", tmp_path / "a", stdin="int main(void){}")
    if subprocess.run([tmp_path / "a"], capture_output=True).returncode:
        pytest.skip("this sanitizer does not run on this kernel")
    assert run(DEVPOOL, "run", tmp_path / "a").stderr == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ([], "run needs"),
        (["--limit", "lots", "true"], "--limit 'lots'"),
        (["--limit", "", "true"], "write none"),
        (["--limit", "-1G", "true"], "--limit '-1G'"),
        (["--lim", "1G", "true"], "did you mean --limit?"),
        (["--group", "a/b", "true"], "--group 'a/b'"),
        (["--group", "none", "--limit", "1G", "true"], "DEVPOOL_GROUP must name"),
        (["--overflow", "lots", "true"], "--overflow 'lots'"),
        (["--overflow", "", "true"], "--overflow ''"),
        (["--overflow", "unlimited", "true"], "--overflow 'unlimited'"),
        (["--swap", "--turn", "soon", "true"], "--turn 'soon'"),
        (["--swap", "--turn", "0", "true"], "too short"),
        (["--turn", "5s", "true"], "--turn needs --swap"),
        (["--trace", "/missing/job.csv", "true"], "No such file"),
        (["--trace", "/tmp", "true"], "the name of a file"),
        (["--", "no-such-program"], "no-such-program cannot be run: No such file"),
        (["--", "/etc/passwd"], "Permission denied"),
    ],
)
def test_bad_usage_names_its_cause(line, cause):
    assert cause in run(DEVPOOL, "run", *line, status=2).stderr


def test_a_bad_variable_stops_the_program_from_starting():
    done = run(DEVPOOL, "run", "echo", "ran", status=2, DEVPOOL_GPU_LIMIT="lots")
    assert "DEVPOOL_GPU_LIMIT" in done.stderr and not done.stdout


def test_the_flags_become_variables(tmp_path):
    flags = ("--limit", "8 GiB", "--group", "Team", "--trace", "job.csv")
    seen = environment(*flags, cwd=tmp_path, DEVPOOL_GROUP_GPU1_LIMIT="9G")
    assert {name: value for name, value in seen.items() if name.startswith("DEVPOOL_")} == {
        "DEVPOOL_DIR": str(tmp_path / "shm"),
        "DEVPOOL_GROUP": "Team",
        "DEVPOOL_GROUP_GPU_LIMIT": "8 GiB",
        "DEVPOOL_TRACE": str(tmp_path / "job.csv"),
        "DEVPOOL_TRACE_LINK": "on",
    }


@needs_shim
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("", ""),
        ("--swap", "SWAP=on"),
        ("--swap --swap-exempt", "SWAP=exempt"),
        ("--swap --turn auto --overflow 25%", "SWAP=on SWAP_TURN=auto OVERFLOW=25%"),
        ("--swap --group g --limit 26G", "SWAP=on GROUP=g GROUP_GPU_LIMIT=26G"),
        (
            "--swap --overflow 8G RUN --turn 30s --overflow off",
            "SWAP=on SWAP_TURN=30s OVERFLOW=off",
        ),
    ],
)
def test_swap_and_overflow_set_only_their_variables(flags, wanted):
    words = [part for w in flags.split() for part in ((DEVPOOL, "run") if w == "RUN" else (w,))]
    seen = {
        f"{name}={value}" for name, value in environment(*words).items() if name != "DEVPOOL_DIR"
    }
    assert {v for v in seen if v.startswith("DEVPOOL_")} == {f"DEVPOOL_{v}" for v in wanted.split()}


def test_an_exempt_program_has_no_turn_and_swapping_needs_the_shim():
    done = run(DEVPOOL, "run", "--swap-exempt", "--turn", "5s", "true", status=2)
    assert ("keeps the card" if SHIM.exists() else "needs the shim") in done.stderr


def test_torch_goes_first_in_the_python_path():
    seen = environment("--torch", DEVPOOL, "run", "--torch", PYTHONPATH="/mine")
    assert (seen["DEVPOOL_TORCH"], seen["PYTHONPATH"]) == ("on", f"{ROOT}/python/boot:/mine")


@needs_shim
def test_other_preloads_stay_and_the_shim_is_added_once():
    seen = environment(DEVPOOL, "run", LD_PRELOAD="libm.so.6")
    assert seen["LD_PRELOAD"] == f"libm.so.6:{SHIM.resolve()}"


@needs_shim
@pytest.mark.parametrize("name", ["prefix", "with a space"])
def test_a_moved_prefix_uses_its_own_files(name, tmp_path):
    prefix = tmp_path / name
    (prefix / "bin").mkdir(parents=True)
    shutil.copytree(ROOT / "python/boot", prefix / "lib/devpool/boot")
    shutil.copy(DEVPOOL, prefix / "bin")
    shutil.copy(SHIM, prefix / "lib")
    shutil.copy(BUILD / ".libs/libdevpool.so.0", prefix / "lib")
    (tmp_path / "link").symlink_to(prefix / "bin/devpool")

    maps = run(tmp_path / "link", "run", "cat", "/proc/self/maps")
    assert f"{prefix}/lib/{SHIM.name}" in maps.stdout and not maps.stderr
    path = environment("--torch", command=tmp_path / "link", PYTHONPATH="")["PYTHONPATH"]
    assert Path(path) == prefix / "lib/devpool/boot"


def test_a_build_without_the_shim_says_so():
    assert ("without its shim" in run(DEVPOOL, "run", "true").stderr) == (not SHIM.exists())
