"""The outcome of a `torch.distributed` call, as `Work`, futures and `destroy_process_group` report it."""

import os
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ringleader
from ranks import TIMEOUT_SECONDS, kill_current_process, make_script_command, run_command, run_process_group


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def notify_peer():
    dist.send(torch.ones(1), 1 - dist.get_rank(), tag=99)


def wait_for_peer():
    dist.recv(torch.ones(1), 1 - dist.get_rank(), tag=99)


def start_batch(tensor):
    with dist._coalescing_manager(device=tensor.device, async_ops=True) as manager:
        dist.irecv(tensor, 1)
        dist.broadcast(tensor.clone(), 1, async_op=True)
    return manager.works[0]


START_CALL = {
    "collective": lambda tensor: dist.all_reduce(tensor, async_op=True),
    "sparse": lambda tensor: dist.all_reduce(tensor.to_sparse(), async_op=True),
    "receive": lambda tensor: dist.irecv(tensor, 1),
    "batch": start_batch,
}


@pytest.mark.parametrize("kind", START_CALL)
def test_every_method_reports_a_failure(kind):
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            kill_current_process()
        work = START_CALL[kind](torch.ones(2))
        assert (work.is_completed(), work.is_success(), work.exception()) == (False, False, None)
        notify_peer()
        wait_until(work.is_completed)
        assert not work.is_success()
        assert isinstance(work.exception(), ringleader.RankLostError)
        for method in (work.wait, work.wait, work.synchronize, work.result, work._source_rank):
            with pytest.raises(ringleader.RankLostError):
                method()
        with pytest.raises(RuntimeError, match="died"):
            work.get_future().wait()
        assert work.is_completed() and not work.is_success()

    run_process_group(2, run_rank, killed_ranks=[1])


def test_every_method_reports_a_success_also_with_gloo():
    def run_rank(_):
        for group in (None, dist.new_group(backend="gloo")):
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            assert work.wait() and work.is_completed() and work.is_success() and work.exception() is None
            assert work.result()[0].item() == work.get_future().wait()[0].item() == 2

    run_process_group(2, run_rank)


def test_expired_wait_raises_runtime_error_and_call_continues():
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if rank == 0:
            with pytest.raises(RuntimeError, match="Timed out") as raised:
                work.wait(timedelta(milliseconds=10))
            assert isinstance(raised.value, TimeoutError)
            notify_peer()
        assert work.result()[0].item() == 2

    run_process_group(2, run_rank)


@pytest.mark.parametrize("is_subgroup", [False, True])
@pytest.mark.parametrize("fault", ["mismatch", "refusal", "sparse"])
def test_destroy_raises_an_error_that_was_only_polled(fault, is_subgroup):
    def run_rank(rank):
        group = dist.new_group() if is_subgroup else None
        tensor, op, message = {
            "mismatch": (torch.ones(1 + rank), dist.ReduceOp.SUM, "ranks disagree"),
            "refusal": (torch.ones(1), dist.ReduceOp.BXOR, "xor"),
            "sparse": (torch.ones(1 + rank).to_sparse(), dist.ReduceOp.SUM, "mismatched sparse"),
        }[fault]
        work = dist.all_reduce(tensor, op, group, async_op=True)
        wait_until(work.is_completed)
        with pytest.raises(ringleader.Error, match=message):
            dist.destroy_process_group(group)
        dist.destroy_process_group(group)

    run_process_group(2, run_rank)


@pytest.mark.parametrize("observer", ["blocking", "wait", "future", "monitored_barrier"])
def test_destroy_is_quiet_after_the_failure_was_raised(observer):
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            if observer != "monitored_barrier":
                kill_current_process()
            with pytest.raises(ringleader.GroupError):
                wait_for_peer()
            return
        dist.irecv(torch.ones(1), 1)
        dist.all_reduce(torch.ones(1), async_op=True)
        work = dist.all_reduce(torch.ones(1), async_op=True)
        observers = {
            "blocking": dist.barrier,
            "wait": work.wait,
            "future": work.get_future().wait if observer == "future" else None,
            "monitored_barrier": lambda: dist.monitored_barrier(timeout=timedelta(milliseconds=50)),
        }
        notify_peer()
        with pytest.raises(RuntimeError, match=r"died|monitoredBarrier"):
            observers[observer]()
        dist.destroy_process_group()

    run_process_group(2, run_rank, killed_ranks=[1])


FUTURE_READERS = {
    "wait": lambda future: future.wait(),
    "wait_all": lambda future: torch.futures.wait_all([future]),
    "callback": lambda future: future.then(lambda parent: parent.value()).wait(),
}


@pytest.mark.parametrize("reader", [None, *FUTURE_READERS])
def test_error_in_a_future_is_reported_only_if_it_is_read(reader):
    def run_rank(rank):
        future = dist.all_reduce(torch.ones(1 + rank), async_op=True).get_future()
        future.then(lambda _: None).wait()
        with pytest.raises(RuntimeError, match="ranks disagree"):
            FUTURE_READERS[reader](future) if reader else dist.destroy_process_group()
        dist.destroy_process_group()

    run_process_group(2, run_rank)


@pytest.mark.parametrize(
    ("statement", "expected_status"),
    [
        ("pass", 1),
        ("work.get_future().then(lambda _: None).wait()", 1),
        ("with contextlib.suppress(RuntimeError): work.get_future().wait()", 0),
    ],
)
def test_only_an_unreported_error_makes_exit_status_nonzero(statement, expected_status):
    source = f"""
        import contextlib
        import torch, torch.distributed as dist
        from ringleader.torch import register
        register()
        dist.init_process_group("ringleader", store=dist.HashStore(), rank=0, world_size=1)
        work = dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR, async_op=True)
        {statement}
    """
    _, stderr = run_command(*make_script_command(source), expected_status=expected_status)
    assert expected_status == 0 or "xor" in stderr


@pytest.mark.parametrize("sent_count", [0, 2])
def test_short_message_is_reported_without_its_work(sent_count):
    def run_rank(rank):
        if rank == 1:
            dist.irecv(torch.ones(3), 0)
            notify_peer()
        else:
            wait_for_peer()
            dist.send(torch.ones(sent_count), 1)
        with pytest.raises(ringleader.MismatchError, match=f"sent {sent_count} x f32.*expected 3 x f32"):
            wait_for_peer()

    run_process_group(2, run_rank)


def test_receive_fills_a_strided_tensor_without_its_work():
    def run_rank(rank):
        base = torch.zeros(4)
        if rank == 0:
            wait_for_peer()
            dist.send(torch.ones(2), 1)
            return notify_peer()
        dist.irecv(base[::2], 0)
        notify_peer()
        wait_for_peer()
        assert base.tolist() == [1, 0, 1, 0]

    run_process_group(2, run_rank)


REFUSED_CALLS = {
    "length": lambda: dist.group.WORLD.allreduce([torch.ones(2)] * 2),
    "inputs": lambda: dist.group.WORLD.allgather([[torch.ones(2)] * 2], [torch.ones(2)] * 2),
    "factor": lambda: dist.all_reduce(torch.ones(2, dtype=torch.long), dist.ReduceOp.PREMUL_SUM(0.5)),
    "divisor": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
    "splits": lambda: dist.all_to_all_single(torch.ones(2, 0), torch.ones(2, 0), [1, 1], [3, -1]),
    "sparse": lambda: dist.all_reduce(torch.ones(2).to_sparse(), dist.ReduceOp.MAX),
}


@pytest.mark.parametrize("refusal", REFUSED_CALLS)
def test_refused_call_takes_its_sequence_number(refusal):
    def run_rank(rank):
        with pytest.raises(ringleader.ArgumentError):
            REFUSED_CALLS[refusal]()
        dist.barrier()
        if rank == 0:
            with pytest.raises(ringleader.ArgumentError):
                REFUSED_CALLS[refusal]()
        with pytest.raises(ringleader.MismatchError):
            dist.all_reduce(torch.ones(2))

    run_process_group(2, run_rank)


def test_futures_share_one_thread():
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            for tag in reversed(range(50)):
                dist.send(torch.tensor([tag]), 0, tag=tag)
            return
        thread_count = len(os.listdir("/proc/self/task"))
        futures = [dist.irecv(torch.tensor([-1]), 1, tag=tag).get_future() for tag in range(50)]
        assert len(os.listdir("/proc/self/task")) <= thread_count + 2
        notify_peer()
        assert [future.wait()[0].item() for future in futures] == list(range(50))

    run_process_group(2, run_rank)


def test_future_callback_can_send():
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            dist.send(torch.ones(1), 0)
            return wait_for_peer()
        future = dist.irecv(torch.ones(1), 1).get_future().then(lambda _: notify_peer())
        notify_peer()
        future.wait()

    run_process_group(2, run_rank)


@pytest.mark.parametrize("kind", ["receive", "failed collective"])
def test_callback_can_wait_for_a_future_that_it_creates(kind):
    def wait_for_nested_future(_):
        future = START_CALL[kind.split()[-1]](torch.zeros(1)).get_future()
        notify_peer()
        return future.wait()[0].item()

    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            dist.send(torch.ones(1), 0)
            wait_for_peer()
            return dist.send(torch.ones(1), 0) if kind == "receive" else kill_current_process()
        future = dist.irecv(torch.ones(1), 1).get_future().then(wait_for_nested_future)
        notify_peer()
        if kind == "receive":
            assert future.wait() == 1
        else:
            with pytest.raises(RuntimeError, match="died"):
                future.wait()

    run_process_group(2, run_rank, killed_ranks=[1])


def test_completed_sends_are_freed_while_a_receive_is_pending():
    def run_rank(rank):
        if rank == 1:
            for _ in range(500):
                dist.recv(torch.empty(1 << 18), 0)
                notify_peer()
            wait_for_peer()
            return dist.send(torch.ones(1), 0, tag=1)
        pending_work, storages = dist.irecv(torch.ones(1), 1, tag=1), []
        for _ in range(500):
            tensor = torch.empty(1 << 18)
            storages.append(weakref.ref(tensor.untyped_storage()))
            dist.isend(tensor, 1)
            del tensor
            wait_for_peer()
        assert not pending_work.is_completed()
        assert sum(storage() is not None for storage in storages) == 0
        notify_peer()
        pending_work.wait()

    run_process_group(2, run_rank)


@pytest.mark.parametrize("kind", ["collective", "receive"])
def test_replaced_storage_is_held_until_completion(kind):
    def run_rank(rank):
        tensor = torch.ones(1 << 16)
        if rank == 1:
            wait_for_peer()
            return dist.all_reduce(tensor) if kind == "collective" else dist.send(tensor, 0)
        work, storage = START_CALL[kind](tensor), weakref.ref(tensor.untyped_storage())
        tensor.data = torch.zeros(1)
        unrelated_tensors = [torch.zeros(1 << 16) for _ in range(8)]
        assert storage() is not None
        notify_peer()
        work.wait()
        assert storage() is None and not any(other.any() for other in [tensor, *unrelated_tensors])

    run_process_group(2, run_rank)


def test_per_call_timeout_does_not_apply_to_another_thread():
    def run_rank(rank):
        if rank == 1:
            wait_for_peer()
            dist.barrier()
            # Exceed the barrier's timeout while the receive of rank 0 is pending.
            with pytest.raises(TimeoutError):
                (work := dist.irecv(torch.ones(1), 0)).wait(timedelta(seconds=1.5))
            notify_peer()
            return work.wait()
        with ThreadPoolExecutor() as executor:
            barrier = executor.submit(dist.barrier, timeout=timedelta(seconds=1))
            wait_until(
                lambda: any(
                    frame.f_globals["__name__"] == "ringleader.torch.backend"
                    for frame in sys._current_frames().values()
                )
            )
            work = dist.irecv(torch.ones(1), 1, tag=99)
            notify_peer()
            barrier.result()
        work.wait()
        dist.send(torch.ones(1), 1)

    run_process_group(2, run_rank)


def test_overlapping_blocking_collectives_of_two_threads_fail():
    def run_rank(rank):
        if rank == 1:
            with pytest.raises(ringleader.GroupError, match="two threads"):
                wait_for_peer()
            return
        with ThreadPoolExecutor() as executor:
            for future in [executor.submit(dist.all_reduce, torch.ones(1)) for _ in range(2)]:
                with pytest.raises(ringleader.GroupError, match="two threads"):
                    future.result()

    run_process_group(2, run_rank)
