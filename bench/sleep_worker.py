"""One process's side of sleep.py. Its allocator is devpool, or a hook mode of the peer's."""

import hashlib
import importlib
import statistics
import time
from typing import Any

import devpool
import torch
from cliffs_worker import driver_free_bytes, milliseconds
from torch.nn import functional
from training_worker import HEADS, LAYERS, LONGEST, VOCABULARY, WIDTH, Decoder, Training, serve
from weights import Holder, Weights, model_sizes

SEQUENCES, GENERATED, TRAINED, TURNS_PER_UPDATE = 256, 32, 32, 5
STEPS_BEFORE, STEPS_AFTER = 10, 16
PATIENCE_SECONDS = 5


class Generator:
    """Greedy decoding with a KV cache. One CUDA graph makes a token for every sequence."""

    def __init__(self) -> None:
        with torch.device("cuda"), torch.no_grad(), devpool.region("generator"):
            self.decoder = Decoder().bfloat16()
            self.token = torch.zeros(SEQUENCES, dtype=torch.int64)
            self.position = torch.zeros(1, dtype=torch.int64)
            with devpool.region("cache"):
                shape = LAYERS, 2, SEQUENCES, HEADS, LONGEST, WIDTH // HEADS
                self.cache = torch.zeros(shape, dtype=torch.bfloat16)
            self.decode()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.decode()

    def decode(self) -> Any:
        x = self.decoder.embed(self.token)
        future = torch.arange(LONGEST, device=x.device) > self.position
        for block, (keys, values) in zip(self.decoder.layers, self.cache, strict=True):
            query, key, value = block.qkv(block.before(x)).view(len(x), 3, HEADS, 1, -1).unbind(1)
            keys.index_copy_(2, self.position, key)
            values.index_copy_(2, self.position, value)
            scores = query @ keys.transpose(-1, -2) * query.shape[-1] ** -0.5
            x = x + block.out((scores.masked_fill(future, -1e4).softmax(-1) @ values).view(x.shape))
            x = x + block.down(functional.gelu(block.up(block.between(x))))
        logits = self.decoder.head(x)
        self.token.copy_(logits.argmax(-1))
        self.position += 1
        return logits

    def generate(self, prompts: Any) -> Any:
        self.cache.zero_()
        self.position.zero_()
        self.token.copy_(prompts)
        tokens = []
        for _ in range(GENERATED):
            self.graph.replay()
            tokens.append(self.token.cpu())
        return torch.stack(tokens, 1)


class Turns:
    """The trainer learns from what the generator wrote, and now and then hands it its weights."""

    def __init__(self, sleeping: bool) -> None:
        self.sleeping = sleeping
        self.update: dict[str, Any] = {}
        self.needs = {"trainer": 0, "generator": 0}
        with devpool.region("trainer"):
            self.training = Training()
        if sleeping:
            devpool.sleep("trainer")
        self.generator = Generator()

    def switch(self, to: str) -> None:
        if self.sleeping and to == "trainer":
            devpool.sleep("cache", discard=True)
            devpool.sleep("generator")
            devpool.wake("trainer")
        elif self.sleeping:
            devpool.sleep("trainer")
            devpool.wake("generator")
            devpool.wake("cache")

    def note_need(self, side: str, *others: str) -> None:
        idle = sum(devpool.region_stats(name).live_bytes for name in others)
        self.needs[side] = max(self.needs[side], devpool.stats().peak_live_bytes - idle)

    def generate(self) -> tuple[Any, str]:
        devpool.reset_peaks()
        with devpool.region("generator"):
            if self.update:
                self.generator.decoder.load_state_dict(self.update)
            tokens = self.generator.generate(torch.randint(VOCABULARY, (SEQUENCES,)))
        logits = self.generator.logits.cpu().view(torch.int16)
        self.note_need("generator", "trainer")
        return tokens, hashlib.sha256(
            tokens.numpy().tobytes() + logits.numpy().tobytes()
        ).hexdigest()

    def train(self, tokens: Any, hand_over: bool) -> float:
        devpool.reset_peaks()
        with devpool.region("trainer"):
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.training.decoder(tokens[:TRAINED].cuda())
            loss.backward()
            self.training.optimizer.step()
            self.training.optimizer.zero_grad()
        state = self.training.decoder.state_dict() if hand_over else {}
        self.update = {name: tensor.cpu() for name, tensor in state.items()}
        self.note_need("trainer", "generator", "cache")
        return float(loss.item())

    def take(self, turn: int) -> dict[str, Any]:
        tokens, digest = self.generate()
        there = milliseconds(lambda: self.switch("trainer"))
        loss = self.train(tokens, turn % TURNS_PER_UPDATE == 0)
        back = milliseconds(lambda: self.switch("generator"))
        return {"results": [digest, loss], "switch_ms": (there + back) / 2}

    def both_fit(self) -> bool:
        try:
            devpool.wake()
        except devpool.OutOfMemoryError:
            return False
        return True


class Sleeper(Holder):
    def __init__(self, allocator: str) -> None:
        super().__init__(allocator)
        self.peer: Any = None
        self.scratch = Weights()
        if allocator in ("preload", "torch"):
            self.peer = importlib.import_module("torch_memory_saver").torch_memory_saver
            self.peer.hook_mode = allocator
            self.peer.retain_cpu_backup = True

    def confine(self, limit: int | None, overflow: int = 0) -> None:
        self.link = None
        self.reset()
        devpool.set_limit(limit)
        devpool.overflow(overflow)
        devpool.reset_peaks()

    def load_region(self, name: str, total: int, kept: bool) -> None:
        weights = self.weights if kept else self.scratch
        with self.peer.region(name, enable_cpu_backup=kept) if self.peer else devpool.region(name):
            for size in model_sizes(total):
                weights.add(size)

    def sleep(self, name: str, discard: bool = False, unchanged: bool = False) -> float:
        if self.peer:
            return milliseconds(lambda: self.peer.pause(name))
        return milliseconds(lambda: devpool.sleep(name, discard=discard, unchanged=unchanged))

    def wake(self, name: str) -> float:
        return milliseconds(lambda: self.peer.resume(name) if self.peer else devpool.wake(name))

    def leave(self, names: list[str], each: int) -> list[dict[str, Any]]:
        """The regions allocate a tensor each in turn, and then sleep one at a time."""
        regions = {name: Weights() for name in names}
        for size in model_sizes(each):
            for name, weights in regions.items():
                with devpool.region(name):
                    weights.add(size)
        found = []
        for name in names:
            torch.cuda.empty_cache()
            before = driver_free_bytes()
            after = devpool.sleep(name)
            left = driver_free_bytes() - before
            others = all(regions[other].intact() for other in names if other != name)
            devpool.wake(name)
            found.append(
                {
                    "bytes": sum(tensor.nbytes for tensor in regions[name].tensors),
                    "left": left,
                    "stayed": after.reserved_bytes,
                    "intact": others and regions[name].intact(),
                }
            )
        return found

    def take_turns(self, count: int, limit: int | None) -> dict[str, Any]:
        self.confine(limit)
        turns = Turns(sleeping=bool(limit))
        taken = [turns.take(turn) for turn in range(count)]
        return {"turns": taken, "needs": turns.needs, "both_fit": turns.both_fit()}

    def timed_step(self, batch: int) -> dict[str, Any]:
        self.training = self.training or Training()
        began = time.perf_counter()
        loss = self.training.step(batch, LONGEST).item()
        took = (time.perf_counter() - began) * 1e3
        return {"ms": took, "loss": loss, "host_bytes": devpool.stats().host_bytes}

    def spike(self, batch: int, large: int) -> dict[str, Any]:
        before = [self.timed_step(batch) for _ in range(STEPS_BEFORE)]
        spike = self.timed_step(large)
        after = [self.timed_step(batch) for _ in range(STEPS_AFTER)]
        began = time.perf_counter()
        while devpool.stats().host_bytes and time.perf_counter() - began < PATIENCE_SECONDS:
            time.sleep(0.01)
        stats = devpool.stats()
        return {
            "before": before,
            "spike": spike,
            "after": after,
            "idle_seconds": time.perf_counter() - began,
            "host_bytes": stats.host_bytes,
            "peak_live": stats.peak_live_bytes,
            "peak_overflow": stats.peak_overflow_bytes,
        }

    def cost_of_overflow(self, batch: int, size: int) -> float:
        """In one process, since two differ in speed by more than this could."""
        times: dict[int, list[float]] = {0: [], size: []}
        for allowed in [0, size] * 5:
            with devpool.overflow(allowed):
                times[allowed].append(self.timed_step(batch)["ms"])
        return statistics.median(times[size]) / statistics.median(times[0])

    def optimize(self, width: int, batch: int, steps: int, limit: int | None) -> dict[str, Any]:
        """Under a limit, the optimizer's state is offloaded."""
        self.confine(limit)
        self.training = Training(width, fused=True)
        self.training.loss(1, LONGEST).backward()
        with devpool.region("optimizer"):
            self.training.optimizer.step()
        self.training.optimizer.zero_grad()
        if limit:
            devpool.offload("optimizer")
        taken = [self.timed_step(batch) for _ in range(steps)]
        stats, state = devpool.stats(), devpool.region_stats("optimizer").live_bytes
        return {"steps": taken, "state": state, "peak_live": stats.peak_live_bytes}


if __name__ == "__main__":
    serve(Sleeper)
