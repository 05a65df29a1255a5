"""One process's side of swap.py: a PyTorch program that knows nothing of devpool."""

import ctypes
import time
from typing import Any

import torch
from cliffs_worker import milliseconds
from training_worker import LONGEST, Training, serve
from weights import Holder

LEAD_IN, LAUNCHES = 100, 4000
BATCH = 32
CHECKPOINT_ARGUMENT_BYTES = 64


class Program(Holder):
    def total_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[1])

    def first_kernel(self) -> None:
        self.weights.tensors[-1][0].add_(0)
        torch.cuda.synchronize()

    def checkpoint(self, call: str, pid: int) -> float:
        """The milliseconds of one of the driver's cuCheckpointProcess calls on another process."""
        function = getattr(ctypes.CDLL("libcuda.so.1"), f"cuCheckpointProcess{call}")
        began = time.perf_counter()
        if error := function(pid, ctypes.create_string_buffer(CHECKPOINT_ARGUMENT_BYTES)):
            raise SystemExit(f"cuCheckpointProcess{call} failed with {error}")
        return (time.perf_counter() - began) * 1e3

    def steps(self, count: int) -> dict[str, Any]:
        self.training = self.training or Training()
        began = time.perf_counter()
        losses = [self.training.step(BATCH, LONGEST).item() for _ in range(count)]
        took = time.perf_counter() - began
        return {"seconds": took, "losses": losses, "peak": torch.cuda.max_memory_reserved()}

    def time_step(self) -> float:
        """Microseconds, as for a launch."""
        return float(self.steps(2)["seconds"]) / 2 * 1e6

    def time_launch(self) -> float:
        counter = torch.zeros(1, device="cuda")

        def launch(count: int) -> None:
            for _ in range(count):
                counter.add_(1)

        launch(LEAD_IN)
        return milliseconds(lambda: launch(LAUNCHES)) / LAUNCHES * 1e3


if __name__ == "__main__":
    serve(Program)
