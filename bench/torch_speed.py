"""Benchmarks Ringleader against Gloo through torch.distributed, on one host.

    torch_speed.py collectives [-n 2] [--dtypes f32,bf16] [--ops all_reduce,...] [--sizes 8,8K,64M]
    torch_speed.py models [-n 2]

Both backends run in the same processes, in alternating rounds. A round's result is the slowest rank's mean
call time, and the median round is reported. Every rank rewrites its input before every call, outside the
timed region. Sizes refer to the larger buffer, which has at least one element per rank.
"""

import argparse
import functools
import math
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

BACKENDS = ("ringleader", "gloo")
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
OPS = (
    "all_reduce,reduce,broadcast,all_gather_single,all_gather,reduce_scatter_single,reduce_scatter,"
    "all_to_all_single,all_to_all,gather,scatter,barrier"
)
ROOTED_OPS = ("reduce", "broadcast", "gather", "scatter")
WIDTH, HEAD_WIDTH, LAYERS, TOKENS = 512, 64, 4, 32


@dataclass
class BenchmarkCase:
    run_call: Callable[[], object]
    prepare_input: Callable[[], object] = lambda: None
    get_result: Callable[[], Tensor] = lambda: torch.empty(0)


def measure_mean_seconds(case: BenchmarkCase, call_count: int) -> float:
    total = 0.0
    for _ in range(call_count):
        case.prepare_input()
        start_time = time.perf_counter()
        case.run_call()
        total += time.perf_counter() - start_time
    max_seconds = torch.tensor(total / call_count, dtype=torch.float64)
    dist.all_reduce(max_seconds, dist.ReduceOp.MAX)
    return max_seconds.item()


def compare_cases(cases: list[BenchmarkCase], rounds: int, round_seconds: float) -> list[float]:
    """Returns each case's median time. Verifies the first call, then calibrates with two warm-up rounds."""
    results = []
    for case in cases:
        measure_mean_seconds(case, 1)
        results.append(case.get_result().clone())
    torch.testing.assert_close(*results)
    call_counts = [1] * len(cases)
    for _ in range(2):
        call_counts = [
            math.ceil(min(round_seconds / measure_mean_seconds(*pair), 1000))
            for pair in zip(cases, call_counts)
        ]
    times = [
        [measure_mean_seconds(case, count) for case, count in zip(cases, call_counts)] for _ in range(rounds)
    ]
    return [statistics.median(case_times) for case_times in zip(*times)]


def make_collective_case(op: str, size: int, dtype: torch.dtype, group: dist.ProcessGroup) -> BenchmarkCase:
    rank, world_size = dist.get_rank(), dist.get_world_size()
    is_in_place = op in ("all_reduce", "reduce", "broadcast")
    count = (
        size // dtype.itemsize if is_in_place else max(size // dtype.itemsize // world_size, 1) * world_size
    )
    full_buffer, second_buffer = torch.zeros(count, dtype=dtype), torch.zeros(count, dtype=dtype)
    local_block = second_buffer[: count // world_size]
    blocks, second_blocks = list(full_buffer.chunk(world_size)), list(second_buffer.chunk(world_size))
    root_blocks = blocks if rank == 0 else None
    arguments, input_tensor, result_tensor = {
        "all_reduce": ((full_buffer,), full_buffer, full_buffer),
        # Gloo leaves partial sums on the other ranks.
        "reduce": ((full_buffer, 0), full_buffer, full_buffer[: count * (rank == 0)]),
        "broadcast": ((full_buffer, 0), full_buffer, full_buffer),
        "all_gather_single": ((full_buffer, local_block), local_block, full_buffer),
        "all_gather": ((blocks, local_block), local_block, full_buffer),
        "reduce_scatter_single": ((local_block, full_buffer), full_buffer, local_block),
        "reduce_scatter": ((local_block, blocks), full_buffer, local_block),
        "all_to_all_single": ((second_buffer, full_buffer), full_buffer, second_buffer),
        "all_to_all": ((second_blocks, blocks), full_buffer, second_buffer),
        "gather": ((local_block, root_blocks, 0), local_block, full_buffer),
        "scatter": ((local_block, root_blocks, 0), full_buffer, local_block),
        "barrier": ((), local_block, local_block),
    }[op]
    call_count = 0

    def prepare_input() -> None:
        nonlocal call_count
        call_count += 1
        # Ranks return from a rooted call at different times. Without the barriers, a rank's time would
        # include the input writes of a rank on the same core, and the root could start the next call early.
        if op in ROOTED_OPS:
            dist.barrier(group)
        input_tensor.fill_(rank + call_count % 7)
        if op in ROOTED_OPS:
            dist.barrier(group)

    return BenchmarkCase(
        functools.partial(getattr(dist, op), *arguments, group=group), prepare_input, lambda: result_tensor
    )


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.cache: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        h = nn.functional.layer_norm(x, [WIDTH])
        q, k, v = (
            projection(h).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for projection in (self.q, self.k, self.v)
        )
        if not self.training:
            if self.cache:
                k, v = (
                    torch.cat([cached, new], 2)[:, :, -TOKENS:] for cached, new in zip(self.cache, (k, v))
                )
            self.cache = [k, v]
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.training)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(nn.functional.layer_norm(x, [WIDTH]))))


def make_model_case(mode: str, group: dist.ProcessGroup) -> BenchmarkCase:
    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    # Use a distinct dimension name per backend: PyTorch caches meshes by ranks and names, and would
    # otherwise use one process group for both backends.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=(dist.get_backend(group),))
    model: nn.Module = nn.Sequential(*blocks)
    if mode == "tensor-parallel decoding":
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        for block in blocks:
            parallelize_module(block, mesh, {**plan, "out": RowwiseParallel(), "down": RowwiseParallel()})
        token, output = torch.randn(1, 1, WIDTH), torch.empty(1, 1, WIDTH)
        model.eval()
        return BenchmarkCase(torch.no_grad()(lambda: output.copy_(model(token))), get_result=lambda: output)

    if mode == "DDP":
        model = nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        for module in (*blocks, model):
            fully_shard(module, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    inputs, optimizer = torch.randn(1, TOKENS, WIDTH), torch.optim.SGD(model.parameters(), lr=1e-3)

    def run_training_step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return BenchmarkCase(run_training_step, get_result=torch.no_grad()(lambda: model(inputs)))


def parse_size(text: str) -> int:
    return int(text.rstrip("KM")) << {"K": 10, "M": 20}.get(text[-1], 0)


def print_row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def run_rank(rank: int, args: argparse.Namespace, store: Path) -> None:
    dist.init_process_group("gloo", store.as_uri(), rank=rank, world_size=args.n)
    groups = [dist.new_group(backend=backend) for backend in BACKENDS]
    if args.benchmark == "models":
        print_row(f"{args.n} ranks, ms a step", *BACKENDS, "ratio")
        print_row(*["---"] * 4)
        for mode in ("DDP", "FSDP2", "tensor-parallel decoding"):
            ringleader_seconds, gloo_seconds = compare_cases(
                [make_model_case(mode, group) for group in groups], args.rounds, 0.3
            )
            print_row(
                mode,
                f"{ringleader_seconds * 1e3:.1f}",
                f"{gloo_seconds * 1e3:.1f}",
                f"{gloo_seconds / ringleader_seconds:.2f}",
            )
    for dtype in args.dtypes.split(",") if args.benchmark == "collectives" else ():
        sizes = args.sizes.split(",")
        print_row(f"{args.n} ranks, {dtype}: µs (times as fast as Gloo)", *sizes)
        print_row(*["---"] * (len(sizes) + 1))
        for op in args.ops.split(","):
            cells = []
            for size in map(parse_size, sizes[:1] if op == "barrier" else sizes):
                cases = [make_collective_case(op, size, DTYPES[dtype], group) for group in groups]
                ringleader_seconds, gloo_seconds = compare_cases(cases, args.rounds, 0.1)
                cells.append(f"{ringleader_seconds * 1e6:,.0f} ({gloo_seconds / ringleader_seconds:.1f})")
            print_row(op, *cells)
    dist.destroy_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["collectives", "models"])
    parser.add_argument("-n", type=int, default=2, help="the number of ranks")
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--ops", default=OPS)
    parser.add_argument("--sizes", default="8,8K,256K,4M,64M")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(rank, args, Path(directory, "store")))
            for rank in range(args.n)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    return int(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    sys.exit(main())
