"""Caps on an unmodified program, on the stand-in driver: `devpool run` and the files in deploy/."""

import json
import os
import re
import subprocess

import pytest
from site_files import BUILD, CASES, DEPLOY, DEVPOOL, OUT_OF_MEMORY, edited, needs_shim

pytestmark = needs_shim
ALICE = {"DEVPOOL_GROUP": "alice", "DEVPOOL_GROUP_GPU_LIMIT": "100M"}


def under(*flags):
    return [DEVPOOL, "run", *flags]


@pytest.mark.parametrize(
    "inherited",
    [
        ALICE,
        {"DEVPOOL_GROUP": "alice", "DEVPOOL_GROUP_GPU0_LIMIT": '"100 MiB"\r'},
        {"DEVPOOL_GROUP": "a", "DEVPOOL_SUBGROUP": "b", "DEVPOOL_SUBGROUP_GPU_LIMIT": "100M"},
        {"DEVPOOL_OUTER_GROUPS": "alice/gpu=100M"},
        {"CUDA_DEVICE_MEMORY_LIMIT": "100m", "DEVPOOL_CONTEXT_CHARGE": "off"},
    ],
)
@pytest.mark.parametrize(
    "command",
    [
        under("--group", "mine", "--limit", "600M"),
        under("--group", "mine"),
        under("--group", "none"),
        under("--group", "alice", "--limit", "none"),
        under("--limit", "600M", *under("--limit", "700M", *under("--group", "mine"))),
    ],
)
def test_an_inherited_cap_holds_and_is_still_shared(site, inherited, command):
    job = site.start(*command, CASES, "obey", **inherited)
    assert [job.ask("alloc 102"), job.ask("alloc 60")] == [OUT_OF_MEMORY, "0"]
    sibling = site.start(*under(), CASES, "obey", **inherited)
    assert [sibling.ask("alloc 42"), sibling.ask("alloc 40")] == [OUT_OF_MEMORY, "0"]


def test_an_inherited_cap_does_not_lower_the_new_group(site):
    capped = site.start(*under("--group", "team"), CASES, "obey", **ALICE)
    assert capped.ask("alloc 100") == "0"
    mate = site.start(*under("--group", "team", "--limit", "400M"), CASES, "obey")
    assert [mate.ask("alloc 302"), mate.ask("alloc 300")] == [OUT_OF_MEMORY, "0"]


def test_other_inherited_limits_and_hamis_context_charge_stay(site):
    inherited = {"CUDA_DEVICE_MEMORY_LIMIT": "1g", "DEVPOOL_GROUP_HOST_LIMIT": "5%"}
    shown = site.run(*under("--group", "mine", "env"), **inherited).stdout.splitlines()
    assert "DEVPOOL_OUTER_GROUPS=hami/gpu=1g/host=5%" in shown
    assert "DEVPOOL_CONTEXT_CHARGE=measured" in shown
    bad = ALICE | {"DEVPOOL_GROUP_GPU_LIMIT": "lots"}
    refused = site.run(*under("--group", "mine", "true"), status=2, **bad)
    assert 'DEVPOOL_GROUP_GPU_LIMIT="lots"' in refused.stderr


def test_a_job_has_its_own_cap_inside_a_group(site):
    neighbour = site.start(*under("--group", "team", "--limit", "400M"), CASES, "obey")
    assert neighbour.ask("alloc 200") == "0"
    job = site.start(*under("--group", "team", "--job-limit", "20M"), CASES, "obey")
    assert [job.ask("alloc 22"), job.ask("alloc 20"), job.ask("info")] == [
        OUT_OF_MEMORY,
        "0",
        "0 20",
    ]
    assert [neighbour.ask("alloc 182"), neighbour.ask("alloc 180")] == [OUT_OF_MEMORY, "0"]
    assert "--job-limit 'x'" in site.run(*under("--job-limit", "x", "true"), status=2).stderr


def test_a_job_s_own_cap_is_listed_with_the_job_and_can_be_raised(site):
    def stats(*flags):
        return json.loads(site.run(DEVPOOL, "stats", "--json", *flags).stdout)

    job = site.start(*under("--group", "team", "--job-limit", "20M"), CASES, "obey")
    assert job.ask("alloc 20") == "0"
    own = stats()["processes"][0]["subgroup"]
    for flags in ([str(job.pid)], ["--user", str(os.getuid())]):
        assert {group["name"] for group in stats(*flags)["groups"]} == {own, "team"}
    assert [process["pid"] for process in stats("--group", own)["processes"]] == [job.pid]
    site.run(DEVPOOL, "limit", "--group", own, "40M")
    assert [job.ask("alloc 22"), job.ask("alloc 20")] == [OUT_OF_MEMORY, "0"]


@pytest.mark.parametrize(("limit", "lowers"), [("20M", True), ("500M", False)])
def test_lowering_a_running_group_names_the_flag(site, limit, lowers):
    neighbour = site.start(*under("--group", "team", "--limit", "400M"), CASES, "obey")
    assert neighbour.ask("alloc 2") == "0"
    done = site.run(*under("--group", "team", "--limit", limit), CASES, "obey", stdin="alloc 2\n")
    assert "400 MiB" in done.stderr and ("--job-limit" in done.stderr) == lowers


@pytest.mark.parametrize("flag", ["--limit", "--job-limit"])
def test_a_limit_whose_unit_was_forgotten_gets_a_warning(site, flag):
    assert "no unit is in bytes" in site.run(*under(flag, "8192", "true")).stderr
    assert site.run(*under(flag, str(8 << 30), "true")).stderr == ""


@pytest.mark.parametrize(("word", "records"), [("off", False), ("0", False), ("ON", True)])
def test_a_switch_for_the_trace_is_not_the_name_of_a_file(site, monkeypatch, word, records):
    monkeypatch.chdir(site.root)
    site.run(*under("--trace", word), CASES, "obey", stdin="alloc 2\n", DEVPOOL_TRACE="job.csv")
    made = {path.name.split(".")[0] for path in site.root.iterdir()} - {"shm"}
    assert made == ({"devpool"} if records else set())


def test_the_shims_refusals_and_peak_are_logged(site):
    site.run(*under("--limit", "100M"), CASES, "obey", stdin="alloc 60\nalloc 50\n")
    refusal, end = json.loads(site.run(DEVPOOL, "events", "--json").stdout)["events"]
    assert (refusal["device"], refusal["requested_bytes"]) == ("gpu:0", 50 << 20)
    assert (refusal["limit"]["limit_bytes"], end["peak_reserved_bytes"]) == (100 << 20, 60 << 20)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_login_shells_share_their_users_cap(site, shell):
    profile = edited("login-cap.sh", site.root, {"root)": "nobody)", "=10G": "=100M"})
    login = [shell, "-euc", f'. {profile}; exec "$@"', "-"]
    first = site.start(*login, CASES, "obey", DEVPOOL_CONTEXT_CHARGE="off")
    assert [first.ask("alloc 102"), first.ask("alloc 60")] == [OUT_OF_MEMORY, "0"]
    # Neither a shell inside a shell nor a group of the user's own changes that.
    second = site.start(
        *login, *login, CASES, "obey", DEVPOOL_CONTEXT_CHARGE="off", DEVPOOL_GROUP="x"
    )
    assert [second.ask("alloc 42"), second.ask("alloc 40")] == [OUT_OF_MEMORY, "0"]
    shown = site.run(*login, *login, "env").stdout
    assert re.search("^DEVPOOL_OUTER_GROUPS=user-[^;]*/gpu=100M$", shown, re.M)
    assert "DEVPOOL_CONTEXT_CHARGE=measured" in shown


def test_a_shell_that_has_a_cap_still_sees_the_whole_card(site):
    profile = edited("login-cap.sh", site.root, {"root)": "nobody)"})
    nvml = {"LD_LIBRARY_PATH": str(BUILD / "tests/view/.libs")}
    shown = site.run("sh", "-euc", f". {profile}; devpool stats --json", **nvml).stdout
    gpu = json.loads(shown)["gpus"][1]
    assert (gpu["total_bytes"], gpu["used_bytes"]) == (80 << 30, 60 << 30)


def test_a_mistake_in_the_login_file_locks_nobody_out(site):
    profile = edited("login-cap.sh", site.root, {"root)": "nobody)", "=10G": "=lots"})
    done = site.run("sh", "-euc", f". {profile}; env")
    assert "lots" in done.stderr and "no cap" in done.stderr and "LD_PRELOAD" not in done.stdout


def test_a_pods_containers_share_its_cap(site):
    """There is no kubelet here: this starts the container's command with its variables."""
    pod = pytest.importorskip("yaml").safe_load((DEPLOY / "pod.yaml").read_text())
    (container,) = pod["spec"]["containers"]
    given = {v["name"]: v.get("value", "") for v in container["env"]}
    assert given.pop("DEVPOOL_DIR") == container["volumeMounts"][0]["mountPath"]
    given = {name: v.replace("10G", "100M").replace("measured", "10M") for name, v in given.items()}

    def start(uid):
        variables = {name: value.replace("$(POD_UID)", uid) for name, value in given.items()}
        return site.start(*container["command"], CASES, "obey", **variables)

    first, second, stranger = start("1"), start("1"), start("2")
    assert [first.ask("alloc 60"), second.ask("alloc 22")] == ["0", OUT_OF_MEMORY]
    assert [second.ask("alloc 20"), stranger.ask("alloc 90")] == ["0", "0"]


def test_the_files_are_installed(tmp_path):
    targets = ["install-dist_deployDATA", "install-dist_deploySCRIPTS", f"DESTDIR={tmp_path}"]
    subprocess.run(
        ["make", "-s", "-C", DEVPOOL.parent, *targets], check=True, env={"PATH": os.defpath}
    )
    (folder,) = tmp_path.rglob("share/devpool/deploy")
    assert {f.name for f in folder.iterdir()} == {f.name for f in DEPLOY.iterdir()} - {
        "Makefile.inc"
    }
    assert os.access(folder / "slurm-task-prolog.sh", os.X_OK)
