"""The worker processes: one for each allocator, kept alive between measurements."""

import json
import os
import select
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

DEVPOOL = "devpool"
SIMULATED = "devpool-sim"
PYTORCH = "pytorch"
EXPANDABLE = "pytorch-expandable"
ASYNC = "cudaMallocAsync"
MALLOC = "cudaMalloc"
PEERS = (PYTORCH, EXPANDABLE, ASYNC, MALLOC)

TORCH_PLUGIN = "bench/torch_peers.so"


class WorkerError(Exception):
    """The worker gave up, died or ran out of time."""


@dataclass
class Worker:
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    process: subprocess.Popen[bytes] | None = None

    def launch(self) -> None:
        """Starts the process. Its first answer describes the device."""
        # A user's settings would change what the peers are.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTORCH_")}
        self.process = subprocess.Popen(
            self.command,
            env=inherited | self.variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def send(self, job: dict[str, Any]) -> None:
        assert self.process and self.process.stdin
        # If the worker has died, reading its answer says how.
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), json.dumps(job).encode() + b"\n")

    def receive(self, timeout: float) -> dict[str, Any]:
        assert self.process and self.process.stdout
        if not select.select([self.process.stdout], [], [], timeout)[0]:
            raise WorkerError(f"no answer in {timeout:.3g} s")
        line = self.process.stdout.readline()
        if not line:
            raise WorkerError(f"the worker ended with status {self.process.wait()}")
        try:
            answer: dict[str, Any] = json.loads(line)
        except ValueError as error:
            raise WorkerError(f"the worker wrote {line[:200]!r}") from error
        if "fatal" in answer:
            raise WorkerError(answer["fatal"])
        return answer

    def stop(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None


def library_path(torch: Path | None) -> dict[str, str]:
    """Where the peers find PyTorch, and the cudart that came with it."""
    if not torch:
        return {}
    folders = [torch / "lib", *sorted(torch.parent.glob("nvidia/cu*/lib"))]
    paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}


def make_worker(allocator: str, build: Path, device: str, torch: Path | None) -> Worker:
    command = [str(build / "bench/worker"), device]
    if allocator in (PYTORCH, EXPANDABLE):
        mode = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{allocator == EXPANDABLE}"}
        return Worker([*command, str(build / TORCH_PLUGIN), allocator], library_path(torch) | mode)
    if allocator in (ASYNC, MALLOC):
        plugin = build / "bench/.libs/cuda_peers.so"
        return Worker([*command, str(plugin), allocator], library_path(torch))
    # A simulated card exists only in the copy of the library that made its streams.
    if device.startswith("sim"):
        return Worker(command)
    return Worker([*command, str(build / ".libs/libdevpool.so")])
