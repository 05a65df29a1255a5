"""The files of deploy/ in a real Slurm and a real Prometheus, which listen only on loopback."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import urllib.request

import pytest
from site_files import (
    CASES,
    DEPLOY,
    DEVPOOL,
    HERE,
    OUT_OF_MEMORY,
    PUPPET,
    SANITIZED,
    edited,
    eventually,
    needs,
    needs_shim,
)

pytestmark = pytest.mark.skipif(SANITIZED, reason="the plain builds run these")
UNIT = "devpool-exporter.service"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def unit_command(key, metrics):
    (line,) = re.findall(f"^{key}=(.*)", (DEPLOY / UNIT).read_text(), re.M)
    return shlex.split(line.replace("${METRICS}", str(metrics)).replace("15s", "100ms"))


@needs("systemd-analyze")
def test_systemd_accepts_the_unit(site):
    unit = edited(UNIT, site.root, {"ExecStart=devpool": f"ExecStart={DEVPOOL}"})
    assert UNIT not in site.run("systemd-analyze", "verify", "--man=no", unit).stderr


@needs("promtool")
def test_the_rules_ignore_jobs_without_a_limit_and_stale_figures(site):
    assert "SUCCESS" in site.run("promtool", "test", "rules", HERE / "alerts_test.yml").stdout


@needs("prometheus", "prometheus-node-exporter")
@pytest.mark.skipif(not PUPPET.exists(), reason="`make check` builds the program that dies")
def test_ten_jobs_that_die_between_two_scrapes_fire_an_alert(site):
    node, server, metrics = free_address(), free_address(), site.root / "devpool.prom"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        with (
            contextlib.suppress(OSError),
            direct.open(f"http://{server}/api/v1/query", f"query={expression}".encode()) as answer,
        ):
            return json.load(answer)["data"]["result"]
        return []

    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(DEPLOY / "alerts.yml")],
        "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [node]}]}],
    }
    (site.root / "prometheus.yml").write_text(json.dumps(config))
    exporter = site.start(*unit_command("ExecStart", metrics))
    site.start(
        "prometheus-node-exporter",
        f"--web.listen-address={node}",
        "--collector.disable-defaults",
        "--collector.textfile",
        f"--collector.textfile.directory={site.root}",
    )
    site.start(
        "prometheus",
        f"--web.listen-address={server}",
        f"--config.file={site.root}/prometheus.yml",
        f"--storage.tsdb.path={site.root}/data",
    )
    unlimited = site.start(PUPPET, "sim:0")
    assert [unlimited.ask("weights 4000000"), unlimited.ask("weights 1")] == ["0", "0"]
    eventually(lambda: query("devpool_live_bytes > 0"))
    assert query("ALERTS") == []

    for _ in range(10):
        job = site.run(PUPPET, "sim:0", stdin="weights 4000000\n", DEVPOOL_GPU_LIMIT="2M")
        assert job.stdout.split() == ["0", "1"]
    eventually(lambda: query("devpool_out_of_memory_total == 10"))
    (alert,) = (found["metric"] for found in eventually(lambda: query("ALERTS")))
    assert (alert["alertname"], alert["alertstate"]) == ("DevpoolOutOfMemory", "firing")

    exporter.terminate()
    assert exporter.wait() == 0
    site.run(*unit_command("ExecStopPost", metrics))
    eventually(lambda: not query("devpool_live_bytes"))


BATCH = f"""#!/bin/sh
echo 'alloc 102' | {CASES} obey
srun --ntasks=2 --overcommit sh -c '
    (echo alloc 60; until [ -s answer.0 ] && [ -s answer.1 ]; do sleep 0.05; done) |
        {CASES} obey >answer.$SLURM_PROCID'
sort answer.0 answer.1
echo 'alloc 102' | devpool run --group mine --limit 600M {CASES} obey
echo "$DEVPOOL_OUTER_GROUPS"
"""


@needs_shim
@needs("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare")
@pytest.mark.skipif(os.geteuid() != 0, reason="slurmd needs root")
def test_the_prolog_caps_a_slurm_jobs_tasks_together(site):
    private = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("no namespace can be made")
    prolog = edited(
        "slurm-task-prolog.sh",
        site.root,
        {"=10G": "=100M", "devpool=devpool": f"devpool={DEVPOOL}"},
    )
    (site.root / "job.sh").write_text(BATCH)
    submit = "sbatch --quiet --output=job.out job.sh"
    wait = "until grep -qs gpu= job.out; do sleep 0.1; done"
    login = {"DEVPOOL_OUTER_GROUPS": "user-root/gpu=2M", "DEVPOOL_CONTEXT_CHARGE": "off"}
    site.run(*private, HERE / "one_node_slurm.sh", site.root, prolog, f"{submit}; {wait}", **login)
    shown = (site.root / "job.out").read_text().split()
    assert shown == [OUT_OF_MEMORY, "0", OUT_OF_MEMORY, OUT_OF_MEMORY, "job-1/gpu=100M"]
    listed = site.run(DEVPOOL, "events", "--job", "1", "--out-of-memory", "--json").stdout
    assert [event["limit"]["group"] for event in json.loads(listed)["events"]] == ["job-1"] * 3
