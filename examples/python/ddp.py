"""A standard DDP script. Only the backend name is specific to Ringleader.

ringleader run -n 2 -- python ddp.py
torchrun --nproc-per-node 2 ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn


def main() -> None:
    dist.init_process_group("ringleader")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    for step in range(101):
        inputs = torch.randn(32, 16)
        loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            mean_loss = loss.detach().clone()
            dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
            if dist.get_rank() == 0:
                print(f"step {step}: loss {mean_loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
