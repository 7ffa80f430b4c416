"""Tests of `torch.distributed` backend behaviour that PyTorch's test suite does not cover."""

import itertools
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP would import it in every rank.
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.testing import assert_close

import ringleader
from ranks import kill_current_process, run_process_group


def make_values(rank, *shape, dtype=torch.float32):
    return torch.randint(5, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


VIEWS = {
    "offset": lambda base: base[1:7],
    "strided": lambda base: base[1::2, ::3][:, :2],
    "transposed": lambda base: base[2:5, 1:7].t(),
}


@pytest.mark.parametrize("view", VIEWS)
def test_calls_on_views_preserve_adjacent_elements(view):
    view = VIEWS[view]

    def run_rank(rank):
        def assert_view_result(call, result, is_async):
            base, expected = make_values(rank, 12, 8), make_values(rank, 12, 8)
            view(expected).copy_(result)
            work = call(view(base), async_op=is_async)
            assert not is_async or work.wait()
            assert_close(base, expected, rtol=0, atol=0)

        rank_inputs = [view(make_values(peer_rank, 12, 8)) for peer_rank in range(3)]
        rank_chunks = [tensor.chunk(3) for tensor in rank_inputs]
        stacked = torch.cat(rank_inputs)
        for is_async in (False, True):
            for call, result in [
                (dist.all_reduce, sum(rank_inputs)),
                (lambda output, **options: dist.broadcast(output, 1, **options), rank_inputs[1]),
                (
                    lambda output, **options: dist.reduce(output, 1, **options),
                    sum(rank_inputs) if rank == 1 else rank_inputs[rank],
                ),
                (
                    lambda output, **options: dist.all_gather_single(output, rank_chunks[rank][0], **options),
                    torch.cat([chunks[0] for chunks in rank_chunks]),
                ),
                (
                    lambda output, **options: dist.all_gather(
                        list(output.chunk(3)), rank_chunks[rank][1], **options
                    ),
                    torch.cat([chunks[1] for chunks in rank_chunks]),
                ),
                (
                    lambda output, **options: dist.reduce_scatter_single(output, stacked, **options),
                    3 * rank_inputs[rank],
                ),
                (
                    lambda output, **options: dist.reduce_scatter(output, rank_inputs, **options),
                    3 * rank_inputs[rank],
                ),
                (
                    lambda output, **options: dist.scatter(
                        output, rank_inputs if rank == 0 else None, **options
                    ),
                    rank_inputs[rank],
                ),
                (
                    lambda output, **options: dist.all_to_all_single(output, rank_inputs[rank], **options),
                    torch.cat([chunks[rank] for chunks in rank_chunks]),
                ),
            ]:
                assert_view_result(call, result, is_async)
        send_work = dist.isend(rank_inputs[rank], (rank + 1) % 3)
        assert_view_result(
            lambda output, **_: dist.irecv(output, (rank - 1) % 3), rank_inputs[rank - 1], True
        )
        send_work.wait()

    run_process_group(3, run_rank)


def test_sparse_complex_and_bool_results_match_gloo():
    op = dist.ReduceOp

    def run_rank(rank):
        results, gloo = {}, dist.new_group(backend="gloo")
        cases = [
            (make_values(rank, 9, dtype=torch.bool), reduction)
            for reduction in (op.SUM, op.PRODUCT, op.MIN, op.MAX, op.BAND, op.BOR, op.BXOR)
        ]
        cases += [(torch.complex(make_values(rank, 9), make_values(rank + 5, 9)), op.SUM)]
        cases += [(make_values(rank, 4, 3, 2).to_sparse(dimensions), op.SUM) for dimensions in (1, 3)]
        cases += [((make_values(rank, 4, 3) * (rank == 1)).to_sparse(), op.SUM)]
        cases += [
            (torch.sparse_coo_tensor([[1, 1, rank]], [1.0, 2.0, 3.0], (5,), check_invariants=True), op.SUM)
        ]
        for (tensor, reduction), is_async in itertools.product(cases, (False, True)):
            for group in (None, gloo):
                results[group] = tensor.clone()
                work = dist.all_reduce(results[group], reduction, group, is_async)
                assert not is_async or work.wait()
            if tensor.dtype == torch.bool:
                results[gloo] = results[gloo].view(torch.uint8) != 0
            assert_close(results[None], results[gloo], rtol=0, atol=0)

        with pytest.raises(ringleader.ArgumentError, match="must be SUM for sparse tensors"):
            dist.all_reduce(make_values(rank, 3).to_sparse(), op.MAX)
        with pytest.raises(ringleader.MismatchError, match=r"sparse all_reduce"):
            dist.all_reduce(make_values(rank, 3 + rank).to_sparse())

    run_process_group(3, run_rank)


def test_average_and_premultiplied_sum():
    def run_rank(rank):
        tensor, output = (
            torch.full((4,), rank + 1.0, dtype=torch.bfloat16),
            torch.empty(2, dtype=torch.bfloat16),
        )
        dist.reduce_scatter_single(output, tensor, dist.ReduceOp.PREMUL_SUM(0.5))
        assert (output.tolist(), tensor.tolist()) == ([1.5] * 2, [rank + 1] * 4)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        dist.all_reduce(tensor, dist.ReduceOp.PREMUL_SUM(2.0))
        assert tensor.tolist() == [6] * 4

    run_process_group(2, run_rank)


def test_gather_single_and_batch_isend_irecv():
    def run_rank(rank):
        full_buffer = torch.zeros(4)
        dist.gather_single(torch.full((2,), rank + 1.0), full_buffer if rank == 1 else None, dst=1)
        assert full_buffer.tolist() == ([1, 1, 2, 2] if rank == 1 else [0] * 4)

        sent, received = make_values(rank, 300_000), torch.empty(300_000)
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        assert [work.wait() for work in dist.batch_isend_irecv(batch)] == [True, True]
        assert_close(received, make_values(1 - rank, 300_000))

    run_process_group(2, run_rank)


def test_short_message_raises_mismatch_error():
    def run_rank(rank):
        with pytest.raises(ringleader.MismatchError, match="sent 2 x f32, but rank 1 expected 3 x f32"):
            if rank == 0:
                dist.send(torch.ones(2), 1)
                # The eager send may have completed before rank 1 rejects it.
                dist.barrier()
            else:
                dist.recv(torch.ones(3), 0)

    run_process_group(2, run_rank)


def test_groups_are_created_split_and_destroyed():
    def gather_global_ranks(group):
        ranks = [None] * group.size()
        dist.all_gather_object(ranks, dist.get_rank(), group)
        return ranks

    def run_rank(rank):
        for _ in range(2):
            half = dist.split_group(split_ranks=[[2, 0], [1, 3]])
            assert (
                gather_global_ranks(half) == dist.get_process_group_ranks(half) == [[2, 0], [1, 3]][rank % 2]
            )
            dist.destroy_process_group(half)
        local = dist.new_group([1, 2], use_local_synchronization=True) if rank in (1, 2) else None
        assert local is None or gather_global_ranks(local) == [1, 2]
        assert gather_global_ranks(dist.group.WORLD) == [0, 1, 2, 3]

    run_process_group(4, run_rank)


@pytest.mark.parametrize("default_backend", ["gloo", "cpu:ringleader,cuda:gloo"])
def test_subgroup_works_with_different_default_backend(default_backend):
    def run_rank(rank):
        group, tensor = dist.new_group([0, 2], backend="ringleader"), torch.ones(1)
        if rank != 1:
            dist.all_reduce(tensor, group=group)
        dist.all_reduce(tensor)
        return tensor.item()

    assert run_process_group(3, run_rank, backend=default_backend) == [5, 5, 5]


@pytest.mark.parametrize("call_mode", ["blocking", "work", "future", "ddp"])
def test_error_identifies_killed_rank(call_mode):
    def run_rank(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 2:
            kill_current_process()
        calls = {
            "blocking": lambda: dist.all_reduce(torch.ones(2)),
            "work": lambda: dist.all_reduce(torch.ones(2), async_op=True).wait(),
            "future": lambda: dist.all_reduce(torch.ones(2), async_op=True).get_future().wait(),
            "ddp": loss.backward,
        }
        expected_type = ringleader.RankLostError if call_mode in ("blocking", "work") else RuntimeError
        with pytest.raises(expected_type, match=r"rank 2 \(.*\) died"):
            calls[call_mode]()

    run_process_group(3, run_rank, killed_ranks=[2])


def test_mismatched_op_fails_on_all_ranks():
    def run_rank(rank):
        with pytest.raises(ringleader.MismatchError, match=r"rank 0 called .*sum.*rank 1 called .*max"):
            dist.all_reduce(torch.ones(2), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])

    run_process_group(2, run_rank)


@pytest.mark.parametrize("operation", ["all_reduce", "reduce", "broadcast", "all_gather"])
def test_complex_and_real_tensors_of_equal_byte_count_mismatch(operation):
    def run_rank(rank):
        tensor = [torch.ones(4, dtype=torch.complex64), torch.ones(4, 2)][rank]
        arguments = {"all_reduce": [tensor], "all_gather": [[tensor.clone(), tensor.clone()], tensor]}
        with pytest.raises(ringleader.MismatchError):
            getattr(dist, operation)(*arguments.get(operation, [tensor, 0]))
            dist.barrier()

    run_process_group(2, run_rank)


def test_shapes_may_differ_as_with_gloo():
    def run_rank(rank):
        tensor = [torch.arange(6.0).view(2, 3), torch.empty(6)][rank]
        dist.broadcast(tensor, 0)
        assert tensor.flatten().tolist() == list(range(6))

    run_process_group(2, run_rank)


def test_per_call_timeout_overrides_group_timeout():
    def run_rank(rank):
        group = dist.new_group()
        if rank == 0:
            with pytest.raises(ringleader.CallTimeoutError, match=r"after 0.2 s.*rank 1"):
                dist.barrier(group, timeout=timedelta(seconds=0.2))
        dist.barrier()

    run_process_group(2, run_rank)


def test_future_does_not_wait_for_subsequent_calls():
    def run_rank(rank):
        first, second = torch.ones(1), torch.ones(1)
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            dist.all_reduce(first)
            dist.recv(torch.ones(1), 0)
            return dist.all_reduce(second)
        works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, second)]
        future = works[0].get_future()
        dist.send(torch.ones(1), 1)
        assert future.wait()[0].item() == 2
        dist.send(torch.ones(1), 1)
        works[1].wait()

    run_process_group(2, run_rank)


@pytest.mark.parametrize("hook", ["sparse", "bf16", "powersgd"])
def test_ddp_gradients_match_gloo(hook):
    """PowerSGD issues collectives from the completion callbacks of other collectives."""

    def compute_gradients(rank, group):
        torch.manual_seed(0)
        layers = [nn.Embedding(9, 16, sparse=hook == "sparse"), *(nn.Linear(16, 16) for _ in range(4))]
        # With Gloo, the callbacks of several buckets can run in any order.
        bucket_cap_mb = 0.001 if hook != "powersgd" else 25
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers), process_group=group, bucket_cap_mb=bucket_cap_mb
        )
        if hook == "bf16":
            model.register_comm_hook(group, default_hooks.bf16_compress_hook)
        if hook == "powersgd":
            state = powerSGD_hook.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=1)
            model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(5):
            model.zero_grad()
            model(make_values(rank + step, 6, dtype=torch.long)).square().mean().backward()
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    def run_rank(rank):
        assert_close(
            compute_gradients(rank, dist.group.WORLD), compute_gradients(rank, dist.new_group(backend="gloo"))
        )

    run_process_group(2, run_rank)


@pytest.mark.parametrize(
    ("backend", "cpu_backend"), [("ringleader",) * 2, ("cuda:ringleader,cpu:gloo", "gloo")]
)
def test_group_reports_backend_name_unless_backends_are_mixed(backend, cpu_backend):
    def run_rank(_):
        return dist.group.WORLD.name(), dist.group.WORLD._get_backend(torch.device("cpu")).name()

    name = backend if backend == cpu_backend else "custom"
    assert run_process_group(2, run_rank, backend=backend) == [(name, cpu_backend)] * 2
