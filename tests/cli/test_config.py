"""`devpool config` and `devpool devices`."""

import re
from pathlib import Path
from typing import Any

import pytest
from command import Outcome, devpool


def options(outcome: Outcome) -> dict[str, Any]:
    return {option["name"]: option for option in outcome.json["options"]}


def test_values_and_sources() -> None:
    outcome = devpool("config", "--json", DEVPOOL_GPU_LIMIT="8G", DEVPOOL_GPU3_LIMIT="50%")
    found = {name: (o["value"], o["source"]) for name, o in options(outcome).items()}
    assert outcome.json["format_version"] == 1
    assert found["DEVPOOL_GPU_LIMIT"] == ("8G", "environment")
    assert found["DEVPOOL_GPU3_LIMIT"] == ("50%", "environment")
    assert found["DEVPOOL_HOST_LIMIT"] == ("none", "default")


def test_every_form_has_every_option() -> None:
    report = devpool("config", "--json")
    table, markdown = devpool("config").out, devpool("config", "--markdown").out
    assert re.findall(r"^DEVPOOL_\S+", table, re.M) == list(options(report))
    assert re.findall(r"^\| `(.*?)`", markdown, re.M) == list(options(report))
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()} == {5}
    assert f"cpu allocator: {report.json['cpu_allocator']}" in table


def test_a_bad_value_is_shown_and_stays_text() -> None:
    value = '8"\x1b[2J\udcff'
    outcome = devpool("config", "--json", status=2, DEVPOOL_GPU_LIMIT=value)
    assert options(outcome)["DEVPOOL_GPU_LIMIT"]["value"] == '8"\x1b[2J?'
    assert options(outcome)["DEVPOOL_GPU_LIMIT"]["error"]
    table = devpool("config", status=2, DEVPOOL_GPU_LIMIT=value)
    assert "DEVPOOL_GPU_LIMIT" in table.err
    assert "\x1b" not in table.out + table.err


def test_a_misspelt_variable_gets_a_hint() -> None:
    assert "DEVPOOL_GPU_LIMIT" in devpool("config", DEVPOOL_GPU_LIMT="1G").err


def test_devices() -> None:
    variables = {"DEVPOOL_SIM_CARDS": "2", "DEVPOOL_SIM_MEMORY": "16G", "DEVPOOL_GPU1_LIMIT": "25%"}
    listed = {d["device"]: d for d in devpool("devices", "--json", **variables).json["devices"]}
    assert [name for name in listed if "gpu" not in name] == ["cpu", "pinned", "sim:0", "sim:1"]
    assert listed["sim:1"]["total_bytes"] == 16 << 30
    assert (listed["sim:0"]["limit_bytes"], listed["sim:1"]["limit_bytes"]) == (0, 4 << 30)
    assert listed["sim:0"]["simulated"] and not listed["cpu"]["simulated"]
    table = devpool("devices", **variables).out
    assert re.findall(r"^(cpu|pinned|\w+:\d+) ", table, re.M) == list(listed)


def test_devices_refuses_a_bad_variable() -> None:
    assert "DEVPOOL_SIM_CARDS" in devpool("devices", status=2, DEVPOOL_SIM_CARDS="some").err


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("LIMIT", "GPU_LIMIT"),
        ("MAX_MEMORY", "GPU_LIMIT"),
        ("CPU_LIMIT", "HOST_LIMIT"),
        ("GROUP_LIMIT", "GROUP_GPU_LIMIT"),
        ("GROUP_CPU_LIMIT", "GROUP_HOST_LIMIT"),
        ("PINED_LIMIT", "PINNED_LIMIT"),
    ],
)
def test_a_guess_at_a_limit_gets_the_right_one(name: str, meant: str) -> None:
    assert f"did you mean DEVPOOL_{meant}?" in devpool("config", **{f"DEVPOOL_{name}": "1G"}).err


@pytest.mark.parametrize(("word", "level"), [("warn", 2), ("DEBUG", 3), ("err", 1), ("none", 0)])
def test_other_words_for_log_levels(host: Any, word: str, level: int) -> None:
    puppet = host.start(DEVPOOL_LOG=word, DEVPOOL_GPU_LIMIT="2M", DEVPOOL_GPU_LIMT="1")
    assert puppet.ask("weights 3000000") == 1
    log = puppet.finish()
    assert ("warning:" in log, "info:" in log) == (level >= 2, level >= 3)


@pytest.mark.parametrize("word", ["off", "0", "No", "FALSE", "None", '"off"\r', "on", "1"])
def test_a_switch_is_not_the_name_of_a_file(host: Any, tmp_path: Path, word: str) -> None:
    puppet = host.start(how={"cwd": tmp_path}, DEVPOOL_TRACE=word, DEVPOOL_SNAPSHOT=word)
    puppet.do("weights 1").finish()
    recorded = {f"devpool.{puppet.pid}.exit.json", f"devpool.{puppet.pid}.sim0.csv"}
    made = {path.name for path in tmp_path.iterdir()} - {"shm"}
    assert made == (recorded if word in ("on", "1") else set())


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("alice/gpu=lots", "number"),
        ("alice/10G", "gpu=SIZE"),
        ("alice/cpu=1G", "host=SIZE"),
        ("alice=10G", "starts with a name"),
        (";".join("abcdefghijklmnopq"), "more than 16"),
    ],
)
def test_bad_outer_groups_name_their_cause(value: str, cause: str) -> None:
    error = devpool("config", status=2, DEVPOOL_OUTER_GROUPS=value).err
    assert "DEVPOOL_OUTER_GROUPS" in error and cause in error


def test_outer_groups_as_people_type_them(host: Any) -> None:
    puppet = host.start(DEVPOOL_OUTER_GROUPS='" Alice / GPU = 1 GiB/gpu0=50M/pinned=4m; b;"\r')
    assert (puppet.ask("weights 53000000"), puppet.ask("pinned 5000000")) == (1, 1)
    (process,) = host.run("stats", "--json").json["processes"]
    assert (process["group"], process["outer_groups"]) == ("b", ["Alice"])
    assert process["pools"][0]["limit_bytes"] == 50 << 20
