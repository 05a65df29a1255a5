"""One allocator's side of cliffs.py."""

import contextlib
import ctypes
import importlib
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from training_worker import LONGEST, VOCABULARY, Decoder, Training, Worker, lengths, serve

STEPS = 6


def milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


class Cliffs(Worker):
    def fill(self, total: int, size: int, limit: int | None) -> dict[str, float]:
        self.reset(limit)
        took = milliseconds(
            lambda: [
                torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(total // size)
            ]
        )
        self.reset()
        return {"ms": took}

    def train_and_trim(self, limit: int) -> dict[str, float]:
        self.reset(limit)
        self.training = Training()

        def steps(count: int) -> None:
            for _ in range(count):
                assert self.training
                self.training.step(320, LONGEST)
                torch.cuda.empty_cache()

        steps(2)
        took = milliseconds(lambda: steps(STEPS)) / STEPS
        peak, free = torch.cuda.max_memory_reserved(), driver_free_bytes()
        self.reset()
        return {"ms": took, "peak_reserved": peak, "held": driver_free_bytes() - free}

    def load_lightning(self) -> None:
        importlib.import_module("lightning")
        self.train(2, 1, 0)

    def search_batch(self, limit: int) -> dict[str, Any]:
        self.reset(limit)
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
            tuner, module = lightning_job(folder)
            took = milliseconds(lambda: tuner.scale_batch_size(module, mode="binsearch"))
        return {"ms": took, "batch": module.batch_size}

    def train_sharded(self, limit: int) -> dict[str, float]:
        self.reset(limit)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["NCCL_SOCKET_IFNAME"] = "lo"
            torch.distributed.init_process_group(
                "nccl", f"file://{folder}/store", rank=0, world_size=1
            )
            took = sharded_steps()
            torch.distributed.destroy_process_group()
        live, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        self.reset()
        return {"ms": took, "peak_live": live, "peak_reserved": reserved}


def driver_free_bytes() -> int:
    """torch.cuda.mem_get_info gives what devpool's limit leaves."""
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    if ctypes.CDLL("libcuda.so.1").cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
        raise SystemExit("the driver does not say how much is free")
    return free.value


def lightning_job(folder: str) -> tuple[Any, Any]:
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.tuner import Tuner

    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.decoder, self.batch_size = Decoder(), 2

        def training_step(self, tokens: Any, _: int) -> Any:
            return self.decoder(tokens)

        def train_dataloader(self) -> Any:
            tokens = torch.randint(VOCABULARY, (4096, LONGEST))
            return torch.utils.data.DataLoader(tokens, batch_size=self.batch_size)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), lr=1e-4)

    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        plugins=[LightningEnvironment()],  # or it would start MPI
    )
    return Tuner(trainer), Module()


def sharded_steps() -> float:
    from torch.distributed import fsdp

    torch.manual_seed(0)
    with torch.device("cuda"):
        decoder = Decoder()
    precision = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for part in (*decoder.layers, decoder):
        fsdp.fully_shard(part, mp_policy=precision, reshard_after_forward=True)
    optimizer = torch.optim.AdamW(decoder.parameters(), lr=1e-4)

    def steps(seed: int) -> None:
        for length in lengths(2 * STEPS, seed):
            decoder(torch.randint(VOCABULARY, (112, length), device="cuda")).backward()
            optimizer.step()
            optimizer.zero_grad()

    steps(0)
    return milliseconds(lambda: steps(1)) / (2 * STEPS)


if __name__ == "__main__":
    serve(Cliffs)
