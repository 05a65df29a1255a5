"""`devpool config` and `devpool devices`."""

import re
from typing import Any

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
