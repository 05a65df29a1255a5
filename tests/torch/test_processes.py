"""Whole programs: how the allocator gets into them, their children, and their end."""

import json
import subprocess
import sys

import pytest
from common import MIB, SCRIPTS, UNDER_RUN, needs_card, run
from devpool import _layout


def test_installing_too_late_is_refused():
    script = "import torch, devpool.torch; torch.cuda.init(); devpool.torch.install()"
    assert "has started CUDA already" in run(sys.executable, "-c", script, status=1)


def test_an_unedited_script_is_charged_once():
    script = """
import torch, devpool
kept = torch.empty(700 << 20, dtype=torch.uint8, device="cuda")
try:
    torch.empty(700 << 20, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    print(torch.cuda.get_allocator_backend(), devpool.get_limit("gpu:0").held_bytes >> 20)
"""
    backend, held = run(*UNDER_RUN, "--limit", "1G", "--", sys.executable, "-c", script).split()
    assert backend == "devpool" and 700 <= int(held) <= 710


@pytest.mark.parametrize("how", ["call", "command"])
def test_tensors_pass_to_a_spawned_child_and_back(how):
    script = (sys.executable, SCRIPTS / "send.py")
    command = (*script, "install") if how == "call" else (*UNDER_RUN, "--", *script)
    assert run(*command) == "devpool devpool 0"


def test_a_spawned_child_imports_pytorch_only_when_it_needs_to():
    assert run(sys.executable, SCRIPTS / "send_late.py") == "False devpool 45"


def test_dropping_a_received_tensor_waits_only_where_pytorch_would_or_was_told_to():
    waited = run(*UNDER_RUN, "--", sys.executable, SCRIPTS / "send_and_drop.py")
    assert waited == "recorded large last"


@needs_card
def test_ddp_over_nccl_under_torchrun(tmp_path):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1")
    here = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    command = (*UNDER_RUN, "--limit", "4G", "--", *torchrun, *here, SCRIPTS / "ddp.py")
    assert run(*command, NCCL_SOCKET_IFNAME="lo") == "devpool"


def test_sites_name_the_python_line(tmp_path):
    (tmp_path / "job.py").write_text("""import sys, torch, devpool.torch
devpool.torch.install()
kept = torch.empty(5 << 20, dtype=torch.uint8, device="cuda")
devpool.snapshot(sys.argv[1])
print("done")
""")
    run(sys.executable, tmp_path / "job.py", tmp_path / "job.json", DEVPOOL_STACKS="on")
    leaks = subprocess.check_output([_layout.COMMAND, "leaks", "--json", tmp_path / "job.json"])
    assert "job.py:3" in json.dumps(json.loads(leaks)) and str(5 * MIB) in leaks.decode()


def test_a_forked_child_drops_tensors_and_the_program_ends_with_some():
    script = """
import os, threading, torch, devpool.torch
devpool.torch.install()
kept = [torch.empty(1 << 20, device="cuda") for _ in range(4)]
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    kept.append(kept[0] + 1)
if os.fork() == 0:
    kept.clear()
    os._exit(7)
threading.Thread(target=lambda t: threading.Event().wait(), args=(kept.pop(),), daemon=True).start()
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert run(sys.executable, "-c", script) == "7"
