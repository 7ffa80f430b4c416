#!/usr/bin/env python3
"""Check that distributed training gives the same model as training in one process.

    train_parity.py BACKEND [--import MODULE] [--modes ddp,fsdp2,tp]

Start one copy per rank with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set
(torchrun does so). Rank 0 prints one line per mode. Every rank exits non-zero
if any rank's losses, first gradients or final weights differ from the reference.
Results are exchanged through the rendezvous store, not through the backend under test.
"""

import argparse
import importlib
import json
import math
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

VOCAB_SIZE, SEQUENCE_LENGTH, HEAD_WIDTH, LAYER_COUNT, STEP_COUNT, ROWS_PER_RANK = 37, 8, 4, 2, 5, 2
TOLERANCE = 2e-5  # absolute; far above the error from reordering float32 sums
TIMEOUT = timedelta(seconds=60)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        # The head count is inferred, because under tensor parallelism a rank has a subset of the heads.
        q, k, v = (
            projection(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, world_size, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        width = 2 * world_size * HEAD_WIDTH
        self.token, self.position = nn.Embedding(VOCAB_SIZE, width), nn.Embedding(SEQUENCE_LENGTH, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(LAYER_COUNT)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCAB_SIZE)

    def forward(self, tokens):
        x = self.token(tokens) + self.position(torch.arange(SEQUENCE_LENGTH))
        return self.head(self.norm(self.blocks(x)))


def flatten_tensors(tensors):
    """Flatten possibly sharded `tensors` into one unsharded vector."""
    full_tensors = (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    return torch.cat([tensor.detach().flatten() for tensor in full_tensors])


def train_model(model, batches, rows):
    """Return per-row losses of each step, the first gradients and the final weights."""
    # SGD, because Adam would hide gradients that are wrong by a constant factor.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    losses, gradients = [], None
    for batch in batches:
        tokens = batch[rows]
        logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").mean(1)
        optimizer.zero_grad()
        loss.mean().backward()
        if gradients is None:
            gradients = flatten_tensors(parameter.grad for parameter in model.parameters())
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses), gradients, flatten_tensors(model.parameters())


def get_local_rows(rank):
    return slice(rank * ROWS_PER_RANK, (rank + 1) * ROWS_PER_RANK)


def build_ddp(rank, world_size):
    # Only rank 0 starts from the reference weights, so that the initial broadcast is also tested.
    model = Transformer(world_size, seed=rank)
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.005), get_local_rows(rank)


def build_fsdp2(rank, world_size):
    model, mesh = Transformer(world_size), init_device_mesh("cpu", (world_size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model, get_local_rows(rank)


def build_tp(rank, world_size):
    model, mesh = Transformer(world_size), init_device_mesh("cpu", (world_size,))
    for block in model.blocks:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        plan.update({name: RowwiseParallel() for name in ("out", "down")})
        parallelize_module(block, mesh, plan)
    return model, slice(None)


MODES = {"ddp": build_ddp, "fsdp2": build_fsdp2, "tp": build_tp}


def compute_max_error(actual, expected):
    return (actual - expected).abs().nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("backend")
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="module that registers the backend",
    )
    parser.add_argument("--modes", default=",".join(MODES))
    args = parser.parse_args()
    modes = args.modes.split(",")
    if unknown := set(modes) - set(MODES):
        parser.error(f"unknown modes: {', '.join(sorted(unknown))}")
    for module in args.modules:
        importlib.import_module(module)

    torch.set_num_threads(1)
    store, rank, world_size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    if world_size < 2:
        parser.error("WORLD_SIZE must be at least 2")
    dist.init_process_group(
        args.backend,
        store=dist.PrefixStore("group", store),
        rank=rank,
        world_size=world_size,
        timeout=TIMEOUT,
    )

    shape = (STEP_COUNT, world_size * ROWS_PER_RANK, SEQUENCE_LENGTH + 1)
    batches = torch.randint(VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(1))
    expected_losses, expected_gradients, expected_weights = train_model(
        Transformer(world_size), batches, slice(None)
    )

    has_failed = False
    for mode in modes:
        model, rows = MODES[mode](rank, world_size)
        actual = train_model(model, batches, rows)
        expected = (expected_losses[:, rows], expected_gradients, expected_weights)
        store.set(f"parity/{mode}/{rank}", json.dumps(list(map(compute_max_error, actual, expected))))
        reports = [json.loads(store.get(f"parity/{mode}/{peer_rank}")) for peer_rank in range(world_size)]
        loss, gradient, weight = map(max, zip(*reports, strict=True))
        is_within_tolerance = max(loss, gradient, weight) <= TOLERANCE
        has_failed |= not is_within_tolerance
        if rank == 0:
            print(
                f"{mode:5} {'ok' if is_within_tolerance else 'MISMATCH'} "
                f"backend={args.backend} world={world_size} "
                f"max error: loss {loss:.1e} gradient {gradient:.1e} weight {weight:.1e}",
                flush=True,
            )

    # Rank 0 may be hosting the store, so it exits last.
    store.set(f"parity/done/{rank}", "")
    if rank == 0:
        store.wait([f"parity/done/{peer_rank}" for peer_rank in range(world_size)])
    dist.destroy_process_group()
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
