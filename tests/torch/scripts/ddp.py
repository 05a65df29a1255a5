"""DistributedDataParallel over NCCL, for torchrun. It must train as the plain model does."""

import torch
import torch.distributed as dist


def train(wrap):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
    model = wrap(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        optimizer.zero_grad()
        loss = model(torch.randn(64 + 32 * step, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
    return loss.detach()


torch.cuda.set_device(0)
dist.init_process_group("nccl")
loss = train(lambda model: torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=4))
gathered = torch.empty(dist.get_world_size(), device="cuda")
dist.all_gather_into_tensor(gathered, loss.reshape(1), async_op=True).wait()
torch.testing.assert_close(gathered[0], train(lambda model: model))
dist.destroy_process_group()
print(torch.cuda.get_allocator_backend())
