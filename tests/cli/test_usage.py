"""Help, and command lines that are wrong."""

import re
import shutil
import subprocess

import pytest
from command import BUILD, ROOT, devpool

WITH_JSON = ("stats", "limit", "trim", "leaks", "report", "replay", "devices", "config")
WITH_JSON += ("plan", "convert", "events", "sleep", "wake")
COMMANDS = (*WITH_JSON, "top", "snapshot", "completion", "manual", "run")


def test_help_lists_every_command() -> None:
    assert set(re.findall(r"^  (\w+)  ", devpool("--help").out, re.M)) == set(COMMANDS)
    assert devpool(status=2).err == devpool("help").out


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help_and_is_in_the_manual(name: str) -> None:
    text = devpool(name, "--help").out
    assert text == devpool("help", name).out
    flags = re.findall(r"^  (--[a-z-]+)", text, re.M)
    assert ("--json" in flags) == (name in WITH_JSON)
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


def test_version() -> None:
    version = re.search(r"AC_INIT\(\[devpool\], \[(.*?)\]", (ROOT / "configure.ac").read_text())
    assert version and devpool("--version").out == f"devpool {version[1]}\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("replai", "unknown command 'replai'"),
        ("replay", "needs TRACE"),
        ("replay a b", "unexpected argument 'b'"),
        ("replay a --nonsense", "unknown option '--nonsense'"),
        ("replay a -x", "unknown option '-x'"),
        ("replay a --veri", "did you mean --verify?"),
        ("replay a --lim 1G", "did you mean --limit?"),
        ("replay a --verify=yes", "--verify takes no value"),
        ("replay a --limit", "--limit needs a value"),
        ("replay a --limit lots", "--limit 'lots'"),
        ("replay a --limit=-1G", "--limit '-1G'"),
        ("replay a --repeat 0", "--repeat takes a whole number"),
        ("replay a --repeat -1", "not '-1'"),
        ("replay a --repeat 18446744073709551617", "--repeat takes"),
        ("replay a --busy=soon", "--busy takes"),
        ("replay a --streams many", "bound or raw"),
        ("replay a --device tpu", "tpu"),
        ("replay a --device sim:63", "sim:63"),
        ("replay missing.csv --device cpu", "missing.csv: No such file"),
        ("replay / --device cpu", "Is a directory"),
        ("config --json --markdown", "not both"),
        ("stats --interval 1s", "needs --output"),
        ("stats --json --prometheus", "not both"),
        ("top --interval soon", "--interval 'soon'"),
        ("limit 8G", "either a PID or --group"),
        ("limit 1 lots", "the size 'lots'"),
        ("trim 1 --group a", "either a PID or --group"),
        ("sleep", "either a PID or --group"),
        ("wake 1 --group a", "either a PID or --group"),
        ("wake 1 --owner u0", "--owner needs --group"),
        ("wake 1 --until-used", "unknown option"),
        ("sleep --group=", "names nothing"),
        ("sleep 1 --timeout soon", "--timeout 'soon'"),
        ("sleep python", "no process 'python'"),
        ("replay a --overflow lots", "--overflow 'lots'"),
        ("replay a --overflow 1G --find-limit", "takes no --overflow"),
        ("leaks missing.json", "missing.json: No such file"),
        ("completion csh", "bash or zsh"),
        ("devices gpu", "unexpected argument"),
    ],
)
def test_bad_usage_names_its_cause(line: str, cause: str) -> None:
    outcome = devpool(*line.split(), status=2)
    assert cause in outcome.err
    assert outcome.out == ""


def test_no_gpu_is_not_replaced_silently() -> None:
    assert "--device sim:0" in devpool("replay", "-", status=2, CUDA_VISIBLE_DEVICES="").err


def test_arguments_stay_text() -> None:
    assert "\x1b" not in devpool("\x1b[2J", status=2).err


def test_output_that_cannot_be_written_is_a_failure() -> None:
    with open("/dev/full", "w") as full:  # noqa: PTH123
        done = subprocess.run([BUILD / "devpool", "config"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 3
    assert b"standard output" in done.stderr


def test_the_page_of_options_is_current() -> None:
    assert devpool("config", "--markdown").out in (ROOT / "docs/options.md").read_text()


@pytest.mark.skipif(not shutil.which("mandoc"), reason="mandoc is not installed")
def test_the_man_page_is_clean_and_whole() -> None:
    source = devpool("manual").out
    lint = subprocess.run(["mandoc", "-Tlint"], input=source, capture_output=True, text=True)
    assert [line for line in lint.stdout.splitlines() if not re.search("date|80 bytes", line)] == []
    assert all(f".SS devpool {name}" in source for name in COMMANDS) and "DEVPOOL_WAIT" in source


@pytest.mark.parametrize(
    ("line", "offers"),
    [
        ("re", "report replay"),
        ("stats --p", "--prometheus"),
        ("replay --streams ''", "bound raw"),
        ("replay job", ""),
        ("run --to", "--torch"),
        ("run --swap --turn 5s mapfil", "mapfile"),
        ("sleep --u", "--until-used"),
        ("run --limit 8G mapfil", "mapfile"),
        ("run --torch -- mapfil", "mapfile"),
        ("run --group a python --t", ""),
    ],
)
def test_bash_completes(line: str, offers: str) -> None:
    call = f"COMP_WORDS=(devpool {line}); COMP_CWORD={len(line.split())}; _devpool"
    script = f'{devpool("completion", "bash").out}\n{call}; echo "${{COMPREPLY[*]}}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offers


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_gets_each_flag() -> None:
    setup = '_arguments() { print -l -- "$@" }; words=(devpool replay -); CURRENT=3\n'
    script = setup + devpool("completion", "zsh").out
    assert ":(bound raw)" in subprocess.check_output(["zsh", "-fc", script], text=True)
