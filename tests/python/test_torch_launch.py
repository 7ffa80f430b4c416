"""Tests of PyTorch job startup and shutdown."""

import ctypes
import os
import re
import signal
import socket
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ringleader.torch
from ranks import (
    COMMAND,
    ROOT,
    find_free_port,
    make_launcher_command,
    make_script_command,
    run_command,
    run_processes,
    start_process,
    wait_for_process,
)

DDP_EXAMPLE = ROOT / "examples/python/ddp.py"


def run_all_reduce(rank, world_size, store, timeout=30):
    dist.init_process_group(
        "ringleader", store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout)
    )
    tensor = torch.tensor([rank + 1])
    dist.all_reduce(tensor)
    dist.destroy_process_group()
    return tensor.item()


@pytest.mark.parametrize("launcher", ["torchrun", "ringleader run"])
def test_ddp_example_reduces_loss(launcher):
    assert "import ringleader" not in DDP_EXAMPLE.read_text()
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--nproc-per-node",
        2,
        "--master-port",
        find_free_port(),
        DDP_EXAMPLE,
    ]
    output, stderr = run_command(
        *(torchrun if launcher == "torchrun" else make_launcher_command(2, sys.executable, DDP_EXAMPLE))
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 2
    assert "ringleader" not in stderr


def test_mp_spawn_exits_cleanly_with_open_group(tmp_path):
    (tmp_path / "spawn.py").write_text(f"""
import torch, torch.distributed as dist, torch.multiprocessing as mp

def main(rank):
    dist.init_process_group("ringleader", "tcp://127.0.0.1:{find_free_port()}", rank=rank, world_size=2)
    tensor = torch.ones(1)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    for _ in loader:
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    print(f"{{tensor.item()}};", end="")
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda _: None)

if __name__ == "__main__":
    mp.spawn(main, nprocs=2)
""")
    assert run_command(sys.executable, tmp_path / "spawn.py") == ("16.0;16.0;", "")


def test_sigint_interrupts_collective():
    source = """
        import os, time, torch.distributed as dist
        dist.init_process_group("ringleader")
        if dist.get_rank() == 0:
            print(os.getpid())
            dist.barrier()
        time.sleep(100)
    """
    launcher = start_process(*make_launcher_command(2, *make_script_command(source)))
    os.kill(int(launcher.stdout.readline().split()[-1]), signal.SIGINT)
    assert "KeyboardInterrupt" in wait_for_process(launcher, 128 + signal.SIGINT)[1]


def test_store_is_reusable_and_does_not_contain_token(tmp_path):
    def run_rank(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        return [run_all_reduce(rank, 3, store) for _ in range(4)]

    assert run_processes(3, run_rank) == run_processes(3, run_rank) == [[6] * 4] * 3
    contents = (tmp_path / "store").read_bytes()
    assert b"127.0.0.1" in contents
    assert os.environ["RINGLEADER_TOKEN"].encode() not in contents


def test_rank_with_mismatched_token_is_rejected(tmp_path):
    def run_rank(rank):
        os.environ["RINGLEADER_TOKEN"] = str(rank) * 32
        with pytest.raises(ringleader.JoinError) as caught:
            run_all_reduce(rank, 2, dist.FileStore(str(tmp_path / "store"), -1), timeout=2)
        return str(caught.value)

    assert "token" in run_processes(2, run_rank)[1]


def test_join_error_identifies_missing_rank(tmp_path):
    def run_rank(rank):
        with pytest.raises(ringleader.JoinError, match=r"ranks \[1\] never arrived"):
            run_all_reduce(rank, 2, dist.FileStore(str(tmp_path / "store"), -1), timeout=0.3)

    run_processes(1, run_rank)


def test_remote_ranks_connect_to_rank_0_at_store_host():
    port, clone_newuser, clone_newuts = find_free_port(), 0x1000_0000, 0x0400_0000

    def run_rank(rank):
        # Ranks with different hostnames count as remote. These names do not resolve.
        assert ctypes.CDLL(None).unshare(clone_newuts | (clone_newuser if os.geteuid() else 0)) == 0
        socket.sethostname(f"rank-{rank}.invalid")
        return run_all_reduce(rank, 2, dist.TCPStore("127.0.0.1", port, 2, rank == 0))

    assert run_processes(2, run_rank) == [3, 3]


@pytest.mark.parametrize("world_size_variable", ["", "2"])
def test_two_jobs_on_shared_coordinator_are_isolated(tmp_path, monkeypatch, world_size_variable):
    monkeypatch.setenv("RINGLEADER_WORLD_SIZE", world_size_variable)
    address = f"127.0.0.1:{find_free_port()}"
    coordinator = start_process(COMMAND, "coordinator", "--listen", address, "--http", "127.0.0.1:0")
    monkeypatch.setenv("RINGLEADER_COORDINATOR", address)

    def run_rank(index):
        job_index, rank = (0, index) if index < 2 else (1, index - 2)
        return run_all_reduce(rank, 2 + job_index, dist.FileStore(str(tmp_path / str(job_index)), -1))

    try:
        assert run_processes(5, run_rank) == [3, 3, 6, 6, 6]
    finally:
        coordinator.terminate()
    assert len(set(re.findall(r"torch-\w+", wait_for_process(coordinator)[1]))) == 2


def test_unsupported_torch_version_is_rejected(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(RuntimeError, match=r"requires PyTorch 2.16 or later, got 2.9.1"):
        ringleader.torch.register()
