"""Runs the ranks of a test as separate processes.

Ranks that run a function are forked, which avoids several seconds of importing torch in each.
"""

import atexit
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from pathlib import Path
from subprocess import PIPE

from processes import TIMEOUT_SECONDS, Process

import ringleader

ROOT = Path(__file__).parents[2]
COMMAND = Path(sys.executable).with_name("ringleader")

_fork = multiprocessing.get_context("fork")


def run_processes(world_size, body, killed_ranks=()):
    """Returns the result of `body(rank)` for each rank, or None for the ranks in `killed_ranks`."""

    def run_child(rank, pipe):
        try:
            pipe.send((True, body(rank)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))

    children = []
    try:
        for rank in range(world_size):
            receiver, sender = _fork.Pipe(duplex=False)
            process = _fork.Process(target=run_child, args=(rank, sender))
            process.start()
            sender.close()
            children.append((process, receiver))
        deadline, rank_results = time.monotonic() + TIMEOUT_SECONDS, []
        for rank, (process, pipe) in enumerate(children):
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                rank_results.append((False, f"timed out after {TIMEOUT_SECONDS} s"))
                continue
            try:
                rank_results.append(pipe.recv())
            except EOFError:
                process.join()
                was_killed = rank in killed_ranks and process.exitcode == -signal.SIGKILL
                rank_results.append((was_killed, None if was_killed else f"exit code {process.exitcode}"))
        failures = [f"rank {rank}: {text}" for rank, (is_ok, text) in enumerate(rank_results) if not is_ok]
        assert not failures, "\n".join(failures)
        return [result for _, result in rank_results]
    finally:
        for process, _ in children:
            process.kill()
            process.join()


def run_job(world_size, body, killed_ranks=(), **settings):
    """Returns the result of `body(comm)` for each rank of a job whose coordinator runs in rank 0."""
    ports = _fork.SimpleQueue()

    def run_rank(rank):
        rank_settings = {"world_size": world_size, "rank": rank, "timeout": 30, **settings}
        if rank == 0:
            config = ringleader.Config(**rank_settings)
            port = config.host_coordinator("127.0.0.1:0")
            for _ in range(1, world_size):
                ports.put(port)
        else:
            config = ringleader.Config(coordinator=f"127.0.0.1:{ports.get()}", **rank_settings)
        comm = config.join()
        result = body(comm)
        # Rank 0 must keep the coordinator running until the calls of all ranks have completed.
        exit_barrier.wait(TIMEOUT_SECONDS)
        return result

    def run_or_abort_barrier(rank):
        try:
            return run_rank(rank)
        except BaseException:
            exit_barrier.abort()
            raise

    exit_barrier = _fork.Barrier(world_size - len(killed_ranks))
    return run_processes(world_size, run_or_abort_barrier, killed_ranks)


def run_process_group(world_size, body, killed_ranks=(), backend="ringleader"):
    """Returns the result of `body(rank)` for each rank of a default process group."""
    import torch.distributed as dist

    def run_rank(rank):
        store = dist.FileStore(f"{directory}/store", world_size)
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timedelta(seconds=30)
        )
        result = body(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    with tempfile.TemporaryDirectory() as directory:
        return run_processes(world_size, run_rank, killed_ranks)


def start_process(*command, **options):
    process = Process(*command, **{"stdout": PIPE, "stderr": PIPE} | options)
    atexit.register(process.terminate_group)
    return process


def wait_for_process(process, expected_status=0, timeout=TIMEOUT_SECONDS):
    """Waits for `process`, checks that it exits with `expected_status`, and returns (stdout, stderr)."""
    with process:
        output, stderr = process.wait_for_exit(expected_status, timeout)
    # Strip the rank prefix that the launcher adds to each line.
    return re.sub(r"(?m)^\[ *\d+\] ", "", output), stderr


def run_command(*command, expected_status=0, timeout=TIMEOUT_SECONDS, **options):
    return wait_for_process(start_process(*command, **options), expected_status, timeout)


def make_script_command(source):
    """Returns the command line that runs the Python code in `source`."""
    return [sys.executable, "-u", "-c", textwrap.dedent(source)]


def make_launcher_command(world_size, *command):
    return [COMMAND, "run", "-n", world_size, "--", *command]


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def kill_current_process():
    os.kill(os.getpid(), signal.SIGKILL)
