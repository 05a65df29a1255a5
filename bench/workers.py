"""The worker processes: one for each allocator, kept alive between measurements."""

import json
import os
import select
import subprocess
import sys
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
HOST_ALLOC = "cudaHostAlloc"
RMM = "rmm"
CUB = "cub"
CACHING_PEERS = (PYTORCH, EXPANDABLE, ASYNC, RMM, CUB)
PEERS = (*CACHING_PEERS, MALLOC, HOST_ALLOC)

# These are built on request. CUDA's own allocators are in a plug-in that is always built.
PLUGINS = {
    PYTORCH: "bench/torch_peers.so",
    EXPANDABLE: "bench/torch_peers.so",
    RMM: "bench/rmm_peer.so",
    CUB: "bench/cub_peer.so",
}
CUDA_PLUGIN = "bench/.libs/cuda_peers.so"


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
        timeout = max(0, timeout)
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

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    def stop(self) -> None:
        self.kill()
        if self.process:
            self.process.communicate()
            self.process = None


@dataclass
class Places:
    build: Path
    torch: Path | None  # the packages' directories
    rmm: Path | None

    def library_path(self) -> dict[str, str]:
        """Where the peers find their libraries, and the cudart that came with PyTorch."""
        folders = []
        if self.torch:
            folders += [self.torch / "lib", *sorted(self.torch.parent.glob("nvidia/cu*/lib"))]
        if self.rmm:
            folders += [self.rmm / "lib64", self.rmm.parent / "rapids_logger/lib64"]
        paths = [*map(str, folders), os.environ.get("LD_LIBRARY_PATH", "")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, paths))}

    def why_no_plugin(self, peer: str) -> str | None:
        """Builds the plug-in where there is a Makefile; a build from elsewhere must bring it."""
        if peer in (PYTORCH, EXPANDABLE) and not self.torch:
            return "PyTorch was not found; give --torch"
        if peer == RMM and not self.rmm:
            return "the package librmm was not found; install librmm-cu13, or give --rmm"
        if peer not in PLUGINS or not (self.build / "Makefile").exists():
            return None
        make = ["make", "-s", "-C", str(self.build), PLUGINS[peer]]
        make += [f"TORCH_DIR={self.torch}", f"RMM_DIR={self.rmm}"]
        failed = subprocess.run(make, stdout=sys.stderr).returncode
        return f"{PLUGINS[peer]} did not build" if failed else None

    def worker(self, allocator: str, device: str) -> Worker:
        command = [str(self.build / "bench/worker"), device]
        if allocator in PEERS:
            variables = self.library_path()
            if allocator in (PYTORCH, EXPANDABLE):
                mode = f"expandable_segments:{allocator == EXPANDABLE}"
                variables["PYTORCH_CUDA_ALLOC_CONF"] = mode
            plugin = self.build / PLUGINS.get(allocator, CUDA_PLUGIN)
            return Worker([*command, str(plugin), allocator], variables)
        # A simulated card exists only in the copy of the library that made its streams.
        if device.startswith("sim"):
            return Worker(command, {"DEVPOOL_RUNTIME": "sim"})
        return Worker([*command, str(self.build / ".libs/libdevpool.so")])
