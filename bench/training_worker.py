"""One allocator's side of training.py: answers a JSON request a line on standard input."""

import gc
import json
import random
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

LAYERS, WIDTH, HEADS, VOCABULARY = 8, 768, 12, 8192
SHORTEST, LONGEST = 32, 256


class Block(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        nn = torch.nn
        self.before, self.between = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        """Attention is written out, since the fused kernels' gradients differ from run to run."""
        batch, length, _ = x.shape
        heads = self.qkv(self.before(x)).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        query, key, value = heads.unbind()
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (query @ key.transpose(-1, -2) * query.shape[-1] ** -0.5).masked_fill(future, -1e4)
        x = x + self.out((scores.softmax(-1) @ value).transpose(1, 2).reshape(x.shape))
        return x + self.down(functional.gelu(self.up(self.between(x))))


class Decoder(torch.nn.Module):  # type: ignore[misc]
    """GPT-style. It gives the loss."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, width)
        self.layers = torch.nn.Sequential(*(Block(width) for _ in range(LAYERS)))
        self.head = torch.nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Any) -> Any:
        logits = self.head(self.layers(self.embed(tokens)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def lengths(steps: int, seed: int) -> list[int]:
    """Every run has one batch of the longest length, so that they all have the same peak."""
    generator = random.Random(seed)
    chosen = [generator.randint(SHORTEST, LONGEST) for _ in range(steps)]
    chosen[steps * 2 // 3] = LONGEST
    return chosen


class Training:
    """The decoder under AdamW and bfloat16 autocast, on seeded batches."""

    def __init__(self, width: int = WIDTH, fused: bool | None = None) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            self.decoder = Decoder(width)
        self.optimizer = torch.optim.AdamW(self.decoder.parameters(), lr=1e-4, fused=fused)

    def loss(self, batch: int, length: int) -> Any:
        tokens = torch.randint(VOCABULARY, (batch, length), device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            return self.decoder(tokens)

    def step(self, batch: int, length: int) -> Any:
        loss = self.loss(batch, length)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self, batch: int, steps: int, seed: int) -> list[float]:
        losses = [self.step(batch, length) for length in lengths(steps, seed)]
        return list(torch.stack(losses).tolist())

    def serve(self, batch: int, steps: int, seed: int, streams: list[Any]) -> list[float]:
        """Forward passes only, on the streams in turn."""
        losses = []
        for n, length in enumerate(lengths(steps, seed)):
            with torch.no_grad(), torch.cuda.stream(streams[n % len(streams)]):
                losses.append(self.loss(batch, length))
        torch.cuda.synchronize()
        return list(torch.stack(losses).tolist())


class Worker:
    def __init__(self, allocator: str) -> None:
        self.allocator = allocator
        self.training: Training | None = None
        self.streams: list[Any] = []

    def reset(self, cap: int | None = None) -> None:
        self.training = None
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(cap / total if cap else 1.0)
        torch.cuda.reset_peak_memory_stats()

    def train(self, batch: int, steps: int, seed: int, streams: int = 0) -> dict[str, Any] | None:
        """Goes on from the last call; with streams it only serves. None if memory ran out."""
        self.streams += [torch.cuda.Stream() for _ in range(len(self.streams), streams)]
        try:
            self.training = self.training or Training()
            torch.cuda.synchronize()
            torch.cuda.reset_accumulated_memory_stats()
            start = time.perf_counter()
            if streams:
                losses = self.training.serve(batch, steps, seed, self.streams[:streams])
            else:
                losses = self.training.run(batch, steps, seed)
        except torch.OutOfMemoryError:
            return None
        took = time.perf_counter() - start
        stats = torch.cuda.memory_stats()
        return {
            "step_ms": took * 1000 / steps,
            "driver_calls": stats["num_device_alloc"] + stats["num_device_free"],
            "losses": losses,
            "peak_requested": stats["requested_bytes.all.peak"],
            "peak_reserved": torch.cuda.max_memory_reserved(),
        }

    def calls(self, through: str, live: int) -> float:
        import tensor_calls

        return tensor_calls.nanoseconds(through, live)

    def largest_batch(self, cap: int, steps: int) -> int:
        def finishes(batch: int) -> bool:
            self.reset(cap)
            return self.train(batch, steps, 0) is not None

        low, high = 0, 64
        while finishes(high):
            low, high = high, high * 2
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if finishes(middle) else (low, middle)
        # Fragmentation can fail one size and pass the next.
        while larger := next((size for size in (low + 2, low + 3) if finishes(size)), None):
            low = larger
        self.reset()
        return low

    def pipeline(self, share: float, rounds: int) -> str:
        """PyTorch and CuPy take turns, and each needs `share` of the card while it works."""
        import cupy

        if self.allocator == "devpool":
            import devpool.cupy

            devpool.cupy.install()
        self.reset()
        count = int(torch.cuda.mem_get_info()[0] * share) // 64 // 4
        try:
            for turn in range(rounds):
                features = [torch.full((count,), turn + 1.0, device="cuda") for _ in range(64)]
                summary = torch.stack([part[-1024:] for part in features]).sum(0)
                del features
                spread = [cupy.full(count, i, cupy.float32) for i in range(64)]
                total = sum(part[-1024:] for part in spread) + cupy.from_dlpack(summary)
                del spread
                if float(total[0]) != 64 * (turn + 1) + sum(range(64)):
                    return "wrong result"
        except (torch.OutOfMemoryError, MemoryError) as error:
            return f"{type(error).__module__}.{type(error).__name__}"
        return "finished"

    def card(self) -> str:
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def serve(kind: type[Worker]) -> None:
    allocator = sys.argv[1]
    if not torch.cuda.device_count():
        raise SystemExit("PyTorch finds no GPU")
    if allocator == "devpool":
        import devpool.torch

        devpool.torch.install()
    worker = kind(allocator)
    for line in sys.stdin:
        name, arguments = json.loads(line)
        call: Callable[..., Any] = getattr(worker, name)
        print(json.dumps(call(*arguments)), flush=True)


if __name__ == "__main__":
    serve(Worker)
