"""Forked workers read a pinned data set, and the loader pins their batches for a busy stream."""

import torch
from torch.utils.data import DataLoader, TensorDataset

rows = torch.arange(256, dtype=torch.int32)[:, None].expand(256, 16384).contiguous().pin_memory()
loader = DataLoader(
    TensorDataset(rows), 16, num_workers=2, pin_memory=True, multiprocessing_context="fork"
)
for _ in range(3):
    arrived = []
    torch.cuda._sleep(300_000_000)
    for (batch,) in loader:
        assert batch.is_pinned()
        arrived.append(batch.to("cuda", non_blocking=True))
    assert torch.equal(torch.cat(arrived).cpu(), rows)

import devpool  # noqa: E402

print(rows.nbytes < devpool.stats("pinned").peak_reserved_bytes <= 48 << 20)
