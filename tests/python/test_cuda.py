"""CUDA tensors in `torch.distributed`.

Tests without `requires_gpu` also have a mock variant, in which CPU tensors use the backend's CUDA code path
with no-op streams. That variant covers copies and batching, but not stream ordering.

Tests that use `select_gpu` also run on the mock driver and NCCL, in a pytest process of their own.
"""

import copy
import functools
import os
import sys
import weakref
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import mock_cuda
import ringleader
from ranks import ROOT, kill_current_process, run_command, run_job, run_process_group, run_processes
from ringleader.torch.backend import Backend

# With a distinct NCCL_HOSTID per rank, these settings make NCCL accept ranks that share a GPU.
NCCL_MULTI_HOST_SETTINGS = {"SOCKET_IFNAME": "lo", "NET": "Socket", "NVLS_ENABLE": "0", "RAS_ENABLE": "0"}

requires_gpu = pytest.mark.parametrize("select_device", ["nccl", "native"], indirect=True)
# Without NCCL, a call has completed when it returns.
requires_nccl = pytest.mark.parametrize("select_gpu", ["nccl"], indirect=True)


@pytest.fixture(params=["nccl", "native", "mock"])
def select_device(request, monkeypatch):
    """A function that selects and returns the device of a rank."""
    if request.param == "mock":
        monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        monkeypatch.setattr(Backend, "supports_coalescing", True)
        monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
        return lambda rank: torch.device("cpu")
    return make_gpu_selector(request.param, monkeypatch)


@pytest.fixture(params=["nccl", "native"])
def select_gpu(request, monkeypatch):
    """A function that selects the GPU of a rank, and returns a function that creates tensors on it."""
    if mock_directory := os.environ.get("MOCK_CUDA_DIRECTORY"):
        monkeypatch.setenv("RINGLEADER_NCCL_PATH", mock_directory)
        monkeypatch.setenv("RINGLEADER_BACKEND", request.param)
        return mock_cuda.select_gpu
    select_device = make_gpu_selector(request.param, monkeypatch)
    return lambda rank: functools.partial(torch.tensor, device=select_device(rank))


def make_gpu_selector(backend, monkeypatch):
    # Query in a child process, because a process that has initialized CUDA cannot fork ranks.
    (gpu_count,) = run_processes(1, lambda _: torch.cuda.device_count())
    if gpu_count == 0:
        pytest.skip("needs a GPU")
    monkeypatch.setenv("RINGLEADER_BACKEND", backend)

    def select_shared_gpu(rank):
        os.environ.update({f"NCCL_{name}": value for name, value in NCCL_MULTI_HOST_SETTINGS.items()})
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
        torch.cuda.set_device(rank % gpu_count)
        return torch.device("cuda", rank % gpu_count)

    return select_shared_gpu


def test_collectives_support_strided_views(select_device):
    def run_rank(rank):
        device = select_device(rank)
        base = torch.arange(24.0, device=device).view(4, 6) + rank
        expected = base.clone()
        expected[1:3, ::2] = 2 * (base[1:3, ::2] - rank) + 1
        dist.all_reduce(base[1:3, ::2].t(), async_op=True).wait()
        assert_close(base, expected)

        columns, local_tensor = torch.zeros(3, 2, device=device), torch.full((3,), rank + 1.0, device=device)
        dist.all_gather(list(columns.t()), local_tensor)
        assert columns.tolist() == [[1, 2]] * 3
        dist.reduce_scatter(local_tensor, list(columns.t()))
        assert local_tensor.tolist() == [2 * (rank + 1)] * 3

        sparse = torch.eye(2, device=device)[rank].to_sparse()
        dist.all_reduce(sparse)
        dist.barrier()
        assert sparse.to_dense().tolist() == [1, 1]

    run_process_group(2, run_rank)


def test_batched_send_and_receive_do_not_deadlock(select_device):
    def run_rank(rank):
        sent = torch.full((1 << 20,), rank + 1.0, device=select_device(rank))
        received = sent.new_zeros(1 << 20, 2)
        batch = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received[:, 1], 1 - rank)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert received.unique(dim=0).tolist() == [[0, 2 - rank]]

    run_process_group(2, run_rank)


def test_ddp_averages_gradients(select_device):
    def run_rank(rank):
        device = select_device(rank)
        model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1).to(device))
        model(torch.full((3,), rank + 1.0, device=device)).sum().backward()
        assert model.module.weight.grad.tolist() == [[1.5] * 3]

    run_process_group(2, run_rank)


def test_ddp_matches_single_process_training(select_device):
    def run_rank(rank):
        device = select_device(rank)
        torch.manual_seed(0)
        reference_model = nn.Sequential(
            *(nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(6))
        ).to(device)
        ddp_model = nn.parallel.DistributedDataParallel(copy.deepcopy(reference_model), bucket_cap_mb=0.3)
        batches, initial_weight = (
            torch.randn(5, 2, 8, 256, device=device),
            reference_model[0][0].weight.detach().clone(),
        )
        for model, model_batches in ((reference_model, batches), (ddp_model, batches[:, rank])):
            optimizer = torch.optim.SGD(model.parameters(), lr=10)
            for batch in model_batches:
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
        assert_close(list(ddp_model.parameters()), list(reference_model.parameters()))
        assert (reference_model[0][0].weight - initial_weight).abs().max() > 1e-4

    run_process_group(2, run_rank)


@requires_gpu
def test_killed_rank_is_reported_and_unblocks_stream(select_device):
    def run_rank(rank):
        tensor = torch.zeros(1 << 18, device=select_device(rank))
        with pytest.raises(ringleader.Error, match=r"rank 1 \(.*died"):
            for step in range(1000):
                if (rank, step) == (1, 3):
                    kill_current_process()
                dist.all_reduce(tensor)
                torch.cuda.synchronize()

    run_process_group(2, run_rank, killed_ranks=[1])


@requires_gpu
def test_communicator_accepts_cuda_tensors(select_device):
    def run_rank(comm):
        device = select_device(comm.rank)
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            local_tensor = torch.full((70_001,), comm.rank + 1, dtype=dtype, device=device)
            gathered = local_tensor.new_zeros(2, len(local_tensor))
            comm.all_gather(local_tensor, gathered)
            comm.all_reduce(gathered)
            assert gathered.unique(dim=1).tolist() == [[2], [4]]

    run_job(2, run_rank)


@requires_gpu
def test_call_is_ordered_on_current_stream(select_device):
    def run_rank(rank):
        tensor = torch.zeros(1 << 20, device=select_device(rank))
        dist.all_reduce(tensor)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            tensor += rank + 1
            work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        assert tensor.unique().tolist() == [3]

    run_process_group(2, run_rank)


def test_gpu_faults_on_mock_driver(tmp_path):
    library = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug/libringleader_mock.so"
    # The mock NCCL is not on the search path, where it would replace the library that PyTorch links to.
    (tmp_path / "driver").mkdir()
    for name in ("driver/libcuda.so", "libnccl.so.2"):
        (tmp_path / name).symlink_to(library.resolve(strict=True))
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": f"{tmp_path}/driver",
        "MOCK_CUDA_DIRECTORY": str(tmp_path),
    }
    command = [sys.executable, "-m", "pytest", "-q", f"{__file__}::TestGpuFaults"]
    environment["PYTEST_PLUGINS"] = "older_torch" if "older_torch" in sys.modules else ""
    output, _ = run_command(*command, env=environment, timeout=300)
    assert " passed" in output and "skipped" not in output


def connect_gpus(select_gpu, rank):
    """Runs the first call, in which NCCL blocks until it has connected, and returns the tensor factory."""
    make_tensor = select_gpu(rank)
    tensor = make_tensor([1.0])
    dist.all_reduce(tensor)
    assert tensor.tolist() == [2]
    dist.barrier()
    return make_tensor


class TestGpuFaults:
    """Rank 1 is killed, or enters a call late, after rank 0 has enqueued the call and sent a CPU message."""

    @requires_nccl
    @pytest.mark.parametrize("observer", ["wait", "result", "future", "status", "call", "barrier", "destroy"])
    def test_failure_after_enqueue_is_raised_once(self, select_gpu, observer):
        def run_rank(rank):
            tensor = connect_gpus(select_gpu, rank)([1.0])
            if rank == 1:
                dist.recv(torch.ones(1), 0)
                kill_current_process()
            work = dist.all_reduce(tensor, async_op=observer != "destroy")
            dist.send(torch.ones(1), 1)
            torch.cuda.synchronize()

            def raise_work_exception():
                assert not work.is_success()
                raise work.exception()

            observers = {
                "wait": lambda: work.wait(),
                "result": lambda: work.result(),
                "future": lambda: work.get_future().wait(),
                "status": raise_work_exception,
                "call": lambda: dist.all_reduce(tensor),
                "barrier": dist.barrier,
                "destroy": dist.destroy_process_group,
            }
            with pytest.raises(RuntimeError, match=r"rank 1 \(.*died"):
                observers[observer]()

        run_process_group(2, run_rank, killed_ranks=[1])

    @requires_nccl
    def test_work_is_pending_until_kernel_ends(self, select_gpu):
        def run_rank(rank):
            tensor = connect_gpus(select_gpu, rank)([1.0])
            if rank == 1:
                dist.recv(torch.ones(1), 0)
                return dist.all_reduce(tensor)
            work = dist.all_reduce(tensor, async_op=True)
            assert work.wait() and work.exception() is None and not work.is_completed()
            with pytest.raises(RuntimeError, match="Timed out"):
                work.wait(timedelta(milliseconds=20))
            dist.send(torch.ones(1), 1)
            assert work.wait(timedelta(seconds=30)) and work.is_success()
            assert work.get_future().wait()[0].tolist() == [2]
            assert work.is_completed()

        run_process_group(2, run_rank)

    @requires_nccl
    @pytest.mark.parametrize("is_async", [False, True])
    def test_tensors_are_held_until_kernel_ends(self, select_gpu, is_async):
        def run_rank(rank):
            make_tensor = connect_gpus(select_gpu, rank)
            if rank == 1:
                dist.recv(torch.ones(1), 0)
            tensor = make_tensor([1.0])
            storage = weakref.ref(tensor.untyped_storage())
            dist.all_reduce(tensor, async_op=is_async)
            del tensor
            if rank == 0:
                dist.isend(torch.ones(1), 1, tag=1)
                assert storage() is not None
                dist.send(torch.ones(1), 1)
            else:
                dist.recv(torch.ones(1), 0, tag=1)
            dist.barrier()
            assert storage() is None

        run_process_group(2, run_rank)

    def test_short_message_is_a_mismatch(self, select_gpu):
        def run_rank(rank):
            make_tensor = connect_gpus(select_gpu, rank)
            with pytest.raises(ringleader.MismatchError, match=r"sent 2 x f32.*expected 3 x f32"):
                if rank == 0:
                    dist.send(make_tensor([1.0] * 2), 1)
                else:
                    dist.recv(make_tensor([0.0] * 3), 0)
                dist.barrier()

        run_process_group(2, run_rank)

    def test_receive_reports_its_source(self, select_gpu):
        def run_rank(rank):
            tensor = connect_gpus(select_gpu, rank)([rank + 1.0])
            if rank == 1:
                return dist.send(tensor, 0)
            with pytest.raises(ringleader.ArgumentError, match="`source` must be a rank"):
                dist.irecv(tensor)
            work = dist.irecv(tensor, 1)
            assert work.source_rank() == 1 and tensor.tolist() == [2]

        run_process_group(2, run_rank)


def test_refused_message_ends_its_batch(select_device):
    def run_rank(rank):
        tensor = torch.zeros(2, device=select_device(rank))
        batch = [
            dist.P2POp(dist.isend, tensor, 1 - rank),
            dist.P2POp(dist.irecv, tensor[:1].expand(2), 1 - rank),
        ]
        with pytest.raises(ringleader.ArgumentError, match="share memory"):
            dist.batch_isend_irecv(batch)
        with pytest.raises(ringleader.GroupError, match="sends and receives were discarded"):
            dist.recv(tensor, 1 - rank)

    run_process_group(2, run_rank)
