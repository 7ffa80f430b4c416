"""Python equivalent of `ringleader bench --json`. Each rank runs:

    from_python.py LIBRARY OPS DTYPES SIZES SECONDS

LIBRARY is a torch.distributed backend (`gloo` or `ringleader`), or `numpy` for Ringleader's API on NumPy
arrays. Lists are comma-separated, and sizes are in bytes. The rendezvous uses RANK, WORLD_SIZE and
BENCH_STORE, the path of a file shared by all ranks. Keep the measurement method in sync with
cli/src/timing.rs, and the input pattern with cli/src/workload.rs.
"""

import json
import os
import sys
from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

PATTERN_PERIOD = 251
RANK_SHIFT = 31
CHUNK_ELEMENTS = 16 * PATTERN_PERIOD
TENSOR_BYTES = 4 << 10
MIN_CALL_COUNT = 3

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "i64": torch.int64}
ROOTED_OPS = {"reduce", "broadcast", "gather", "scatter"}
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
NEXT_RANK, PREVIOUS_RANK = (RANK + 1) % WORLD_SIZE, (RANK - 1) % WORLD_SIZE

# The (input, output) block counts of the out-of-place operations.
BLOCK_COUNTS = {
    "all_gather": (1, WORLD_SIZE),
    "gather": (1, WORLD_SIZE),
    "scatter": (WORLD_SIZE, 1),
    "reduce_scatter": (WORLD_SIZE, 1),
    "all_to_all": (WORLD_SIZE, WORLD_SIZE),
    "send_receive": (1, 1),
}

IntegerArray = NDArray[np.signedinteger]


def view_as_integers(tensor: torch.Tensor) -> IntegerArray:
    """Returns a zero-copy NumPy view. NumPy copies faster than torch, but has no bf16, hence integers."""
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]).numpy()


def split_into_chunks(elements: IntegerArray) -> tuple[IntegerArray, IntegerArray]:
    """Returns a 2-D view with one full chunk per row, and a view of the remaining elements."""
    chunked_length = len(elements) // CHUNK_ELEMENTS * CHUNK_ELEMENTS
    return elements[:chunked_length].reshape(-1, CHUNK_ELEMENTS), elements[chunked_length:]


class Workload:
    """A collective on generated input whose expected result is known."""

    def __init__(self, op: str, dtype: torch.dtype, byte_count: int) -> None:
        input_blocks, output_blocks = BLOCK_COUNTS.get(op, (1, 0))
        self.op = op
        self.block_elements = (
            0 if op == "barrier" else -(-byte_count // (dtype.itemsize * max(input_blocks, output_blocks)))
        )
        self.input = torch.zeros(input_blocks * self.block_elements, dtype=dtype)
        self.output = torch.zeros(output_blocks * self.block_elements, dtype=dtype)
        self.byte_count = max(self.input.nbytes, self.output.nbytes)
        self.input_chunks = split_into_chunks(view_as_integers(self.input))
        self.round = 0
        # Floats narrower than 32 bits use values below 5, so that their sums are exact.
        modulus = 5 if dtype.itemsize < 4 else PATTERN_PERIOD
        indices = (
            torch.arange(PATTERN_PERIOD + CHUNK_ELEMENTS) + RANK_SHIFT * torch.arange(WORLD_SIZE)[:, None]
        )
        values = indices % PATTERN_PERIOD % modulus
        self.pattern, self.sums = (
            view_as_integers(values[0].to(dtype)),
            view_as_integers(values.sum(0).to(dtype)),
        )

    def fill_input(self) -> None:
        """Increments `self.round`, and overwrites the entire input with that round's pattern."""
        self.round += 1
        table = self.pattern[(RANK_SHIFT * RANK + self.round) % PATTERN_PERIOD :]
        for chunks in self.input_chunks:
            chunks[:] = table[: chunks.shape[-1]]

    def prepare_call(self) -> Callable[[], object]:
        """Returns a function that runs the collective. Views and lists are created here, so are not timed."""
        source, target = self.input, self.output
        match self.op:
            case "all_reduce":
                return lambda: dist.all_reduce(source)
            case "all_reduce_many":
                tensors = torch.split(source, TENSOR_BYTES // source.element_size())
                return lambda: [dist.all_reduce(tensor) for tensor in tensors]
            case "all_reduce_async":
                return lambda: wait_for_requests(dist.all_reduce(source, async_op=True))
            case "reduce":
                return lambda: dist.reduce(source, 0)
            case "broadcast":
                return lambda: dist.broadcast(source, 0)
            case "all_gather":
                return lambda: dist.all_gather_into_tensor(target, source)
            case "gather":
                blocks = list(target.chunk(WORLD_SIZE)) if RANK == 0 else None
                return lambda: dist.gather(source, blocks, 0)
            case "scatter":
                blocks = list(source.chunk(WORLD_SIZE)) if RANK == 0 else None
                return lambda: dist.scatter(target, blocks, 0)
            case "reduce_scatter":
                return lambda: dist.reduce_scatter_tensor(target, source)
            case "all_to_all":
                return lambda: dist.all_to_all_single(target, source)
            case "send_receive":
                return lambda: wait_for_requests(
                    dist.irecv(target, PREVIOUS_RANK), dist.isend(source, NEXT_RANK)
                )
            case "barrier":
                return dist.barrier
        sys.exit(f"unknown operation {self.op!r} in OPS")

    def prepare_call_on_arrays(self) -> Callable[[], object]:
        if self.op != "all_reduce":
            sys.exit(f"the numpy library supports only all_reduce, got {self.op!r}")
        comm, array = get_communicator(), self.input.numpy()
        return lambda: comm.all_reduce(array)

    def count_mismatches(self) -> int:
        """Returns the number of elements in the last result that differ from their expected values."""
        block_offset = RANK * self.block_elements
        # For each result block: the source rank (None for the sum over all ranks) and the source offset.
        blocks: list[tuple[int | None, int]]
        match self.op:
            # Gloo's reduce uses the other ranks' buffers as scratch space.
            case "reduce" | "gather" if RANK != 0:
                blocks = []
            case "broadcast":
                blocks = [(0, 0)]
            case "all_gather" | "gather":
                blocks = [(rank, 0) for rank in range(WORLD_SIZE)]
            case "scatter":
                blocks = [(0, block_offset)]
            case "reduce_scatter":
                blocks = [(None, block_offset)]
            case "all_to_all":
                blocks = [(rank, block_offset) for rank in range(WORLD_SIZE)]
            case "send_receive":
                blocks = [(PREVIOUS_RANK, 0)]
            case _:
                blocks = [(None, 0)]
        result = view_as_integers(self.output if self.output.numel() else self.input)
        mismatch_count = 0
        for block, (source_rank, source_offset) in enumerate(blocks):
            table = self.sums if source_rank is None else self.pattern
            expected = table[
                (source_offset + RANK_SHIFT * (source_rank or 0) + self.round) % PATTERN_PERIOD :
            ]
            for chunks in split_into_chunks(
                result[block * self.block_elements : (block + 1) * self.block_elements]
            ):
                mismatch_count += int(np.count_nonzero(chunks != expected[: chunks.shape[-1]]))
        return mismatch_count


@cache
def get_communicator() -> Any:
    import ringleader

    return ringleader.join(job="arrays", world_size=WORLD_SIZE, rank=RANK)


def wait_for_requests(*requests: dist.Work | None) -> None:
    for request in requests:
        assert request is not None
        request.wait()


def all_reduce_values(values: list[float], op: dist.ReduceOp.RedOpType) -> list[float]:
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, op)
    return tensor.tolist()


def get_bus_bandwidth_factor(op: str) -> float:
    remote_fraction = (WORLD_SIZE - 1) / WORLD_SIZE
    if op.startswith("all_reduce"):
        return 2 * remote_fraction
    return remote_fraction if WORLD_SIZE in BLOCK_COUNTS.get(op, ()) else 1


def measure_operation(
    library: str, op: str, dtype: str, byte_count: int, target_seconds: float
) -> dict[str, object]:
    workload = Workload(op, DTYPES[dtype], byte_count)
    run_collective = workload.prepare_call_on_arrays() if library == "numpy" else workload.prepare_call()
    has_root, mismatch_count = op in ROOTED_OPS, 0

    def run_batch(call_count: int) -> list[float]:
        """Returns the seconds in the timed calls and the total seconds, each maximized over all ranks."""
        nonlocal mismatch_count
        dist.barrier()
        batch_start, call_seconds = perf_counter(), 0.0
        for _ in range(call_count):
            workload.fill_input()
            if has_root:
                dist.barrier()
            call_start = perf_counter()
            run_collective()
            call_seconds += perf_counter() - call_start
        seconds = all_reduce_values([call_seconds, perf_counter() - batch_start], dist.ReduceOp.MAX)
        mismatch_count += workload.count_mismatches()
        return seconds

    call_count = 1
    while (warm_up_seconds := run_batch(call_count)[1]) < target_seconds / 8:
        call_count *= 2
    call_count = max(int(target_seconds / (warm_up_seconds / call_count)), MIN_CALL_COUNT)
    seconds = run_batch(call_count)[0] / call_count
    algbw_gbps = workload.byte_count / seconds / 1e9
    return {
        "op": op,
        "dtype": dtype,
        "bytes": workload.byte_count,
        "world": WORLD_SIZE,
        "time_us": seconds * 1e6,
        "algbw_gbps": algbw_gbps,
        "busbw_gbps": algbw_gbps * get_bus_bandwidth_factor(op),
        "wrong": int(all_reduce_values([mismatch_count], dist.ReduceOp.SUM)[0]),
        "links": [],
    }


def main() -> None:
    library, ops, dtypes, sizes, target_seconds = sys.argv[1:]
    store = f"file://{os.environ['BENCH_STORE']}"
    backend = "ringleader" if library == "numpy" else library
    dist.init_process_group(backend, init_method=store, rank=RANK, world_size=WORLD_SIZE)
    cases = [(dtype, int(byte_count)) for dtype in dtypes.split(",") for byte_count in sizes.split(",")]
    for op in ops.split(","):
        for dtype, byte_count in cases[:1] if op == "barrier" else cases:
            row = measure_operation(library, op, dtype, byte_count, float(target_seconds))
            if RANK == 0:
                print(json.dumps(row), flush=True)
    # Without this barrier, a rank could close connections from which other ranks are still reading.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
