"""Errors, signals, threads, forks and the interpreter's exit."""

import asyncio
import contextlib
import os
import pickle
import re
import signal
import socket
import threading
import time

import numpy as np
import pytest

import ringleader
from ranks import (
    find_free_port,
    kill_current_process,
    make_launcher_command,
    make_script_command,
    run_command,
    run_job,
    start_process,
    wait_for_process,
)


def test_rank_lost_error_identifies_killed_rank():
    def run_rank(comm):
        pids = np.zeros(3, int)
        comm.all_gather(np.array(os.getpid()), pids)
        comm.barrier()
        if comm.rank == 2:
            kill_current_process()
        with pytest.raises(ringleader.RankLostError, match=r"rank 2 .* died") as caught:
            comm.start.all_reduce(np.ones(4)).wait()
        error = pickle.loads(pickle.dumps(caught.value))
        assert (error.rank, error.hostname, error.pid) == (2, socket.gethostname(), pids[2])
        assert not comm.is_healthy

    run_job(3, run_rank, killed_ranks=[2])


def test_mismatch_error_lists_call_of_each_rank():
    def run_rank(comm):
        with pytest.raises(ringleader.MismatchError, match=r"rank 0 called .*f32.*rank 1 called .*i32"):
            comm.all_reduce(np.ones(4, ["f4", "i4"][comm.rank]))

    run_job(2, run_rank)


def test_timeout_error_identifies_missing_rank():
    def run_rank(comm):
        if comm.rank == 0:
            comm.set_timeout("200ms")
            with pytest.raises(ringleader.CallTimeoutError) as caught:
                comm.barrier()
            assert caught.value.rank == 1

    run_job(2, run_rank)


def test_abort_propagates_to_other_ranks():
    def run_rank(comm):
        if comm.rank == 1:
            return comm.abort("the loss is NaN")
        with pytest.raises(ringleader.GroupError, match=r"rank 1 .* the loss is NaN"):
            comm.barrier()

    run_job(2, run_rank)


@pytest.mark.parametrize("byte_count", [2_500_000, 5_000_000])
def test_large_exception_gives_short_abort_reason(byte_count):
    class InputError(Exception):
        def __repr__(self):
            raise AssertionError("the cost of `repr` is unbounded")

    def run_rank(comm):
        group = comm.group("pair", [0, 1])
        if comm.rank == 0:
            with pytest.raises(InputError), group:
                group.start.barrier()
                raise InputError(bytes(byte_count), "bad input " + "x" * byte_count)
        else:
            with pytest.raises(ringleader.GroupError, match=r'InputError\(<bytes>, "bad input') as caught:
                group.receive(np.ones(1), 0)
            assert len(str(caught.value)) < 1000
        comm.barrier()

    run_job(2, run_rank)


def test_blocking_call_releases_gil():
    """The barrier can complete only after another thread of the blocked rank has run."""

    def run_rank(comm):
        secondary_group = comm.group("side", [0, 1])
        if comm.rank == 0:
            threading.Timer(0.2, secondary_group.barrier).start()
        else:
            secondary_group.barrier()
        comm.barrier()
        return comm.is_healthy

    assert all(run_job(2, run_rank))


FAILING_CALLS = {
    "collective": (lambda comm: comm.start.all_reduce(np.ones(2), "xor"), ringleader.ArgumentError),
    "list": (lambda comm: comm.start.all_gather(np.ones(2), [np.ones(3)] * 2), ringleader.ArgumentError),
    "send": (lambda comm: comm.start.send(np.ones(2), 7), ringleader.ArgumentError),
    "receive": (lambda comm: comm.start.receive(np.ones(2), 7), ringleader.ArgumentError),
    "exchange": (lambda comm: comm.start.exchange([(np.ones(2), 7, 0)], []), ringleader.ArgumentError),
    "spawn": (lambda comm: comm.spawn(lambda: 1 / 0), ZeroDivisionError),
}


@pytest.mark.parametrize("call_name", FAILING_CALLS)
def test_error_of_dropped_handle_is_raised_once(call_name):
    start_call, exception_type = FAILING_CALLS[call_name]

    def run_rank(comm):
        for report_error in (comm.wait_all, comm.commit):
            start_call(comm)
            with pytest.raises(exception_type):
                report_error()
            comm.wait_all()
        with pytest.raises(exception_type):
            start_call(comm).wait()
        comm.wait_all()
        with pytest.raises(exception_type), comm.group("pair", [0, 1]) as group:
            start_call(group)
        comm.barrier()
        start_call(comm)
        with pytest.raises(exception_type):
            comm.close()

    run_job(2, run_rank)


UNREPORTED_ERRORS = {
    "collective": 'comm.start.all_reduce(array, "xor")',
    "send": "comm.start.send(array, 7)",
    "spawn": "comm.spawn(lambda: 1 / 0)",
    "kept handle": "global handle; handle = comm.spawn(lambda: 1 / 0)",
    "exit in with": "with comm: comm.start.send(array, 7); sys.exit(0)",
    "caught exception": "with contextlib.suppress(KeyError), comm: comm.start.send(array, 7); {}[0]",
}


@pytest.mark.parametrize("case", UNREPORTED_ERRORS)
@pytest.mark.parametrize("start_method", [None, "fork"])
def test_unreported_error_changes_exit_status(case, start_method):
    source = f"""
        import contextlib, multiprocessing, sys, numpy as np, ringleader

        def run_rank():
            global comm
            comm, array = ringleader.join(), np.ones(2)
            {UNREPORTED_ERRORS[case]}

        if {start_method!r}:
            process = multiprocessing.get_context({start_method!r}).Process(target=run_rank)
            process.start()
            process.join()
            sys.exit(process.exitcode)
        run_rank()
    """
    _, stderr = run_command(*make_script_command(source), expected_status=1)
    assert re.search("xor is not defined|7 is out of range|ZeroDivisionError", stderr)


def test_handled_failure_does_not_change_exit_status():
    source = """
        import contextlib, numpy as np, ringleader
        comm = ringleader.join()
        comm.spawn(lambda: comm.all_reduce(np.ones(comm.rank + 1)))
        comm.spawn(comm.barrier)
        with contextlib.suppress(ringleader.GroupError):
            comm.barrier()
    """
    assert run_command(*make_launcher_command(2, *make_script_command(source)))[1] == ""


@pytest.mark.parametrize("link", ["auto", "quic"])
@pytest.mark.parametrize("keeps_communicator", [False, True])
def test_message_of_forked_rank_arrives_after_its_exit(link, keeps_communicator):
    source = f"""
        import multiprocessing, time, numpy as np, ringleader
        context = multiprocessing.get_context("fork")
        ports, communicators = context.SimpleQueue(), []

        def send_message():
            coordinator = f"127.0.0.1:{{ports.get()}}"
            comm = ringleader.join(coordinator=coordinator, world_size=2, rank=1, link={link!r})
            if {keeps_communicator}:
                communicators.append(comm)
            comm.send(np.array([7]), 0)

        sender = context.Process(target=send_message)
        sender.start()
        config, data = ringleader.Config(world_size=2, rank=0, link={link!r}), np.zeros(1, int)
        ports.put(config.host_coordinator("127.0.0.1:0"))
        comm = config.join()
        sender.join()
        time.sleep(1)
        comm.receive(data, 1)
        print(data[0], sender.exitcode)
    """
    assert run_command(*make_script_command(source)) == ("7 0\n", "")


def test_overlapping_blocking_collectives_fail_group():
    async def reduce_in_threads(comm):
        calls = [asyncio.to_thread(comm.all_reduce, np.array([value])) for value in (1, 100)]
        return await asyncio.gather(*calls, return_exceptions=True)

    def run_rank(comm):
        # Rank 1 makes no collective, so rank 0's first one is still waiting when its second starts.
        if comm.rank == 0:
            errors = asyncio.run(reduce_in_threads(comm))
        else:
            with pytest.raises(ringleader.GroupError) as caught:
                comm.receive(np.ones(1), 0)
            errors = [caught.value]
        for error in errors:
            assert isinstance(error, ringleader.GroupError)
            assert "two threads" in str(error)

    run_job(2, run_rank)


BLOCKING_CALLS = {
    "collective": lambda comm: comm.barrier(),
    "receive": lambda comm: comm.receive(np.ones(1), 1),
    "handle": lambda comm: comm.start.receive(np.ones(1), 1).wait(),
    "queue": lambda comm: (comm.start.barrier(), time.sleep(0.05), comm.barrier()),
    "group": lambda comm: comm.group("pair", [0, 1]),
    "step": lambda comm: comm.step([], lambda: None),
}


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell starts background jobs with SIGINT ignored, and the ranks would inherit that disposition."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize("call_name", BLOCKING_CALLS)
def test_sigint_interrupts_blocking_call(call_name):
    def run_rank(comm):
        if comm.rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                BLOCKING_CALLS[call_name](comm)
            comm.abort("test finished")

    run_job(2, run_rank, timeout=1000)


CALLS_BEHIND_THREAD = {
    "receive": (lambda comm: comm.receive(np.ones(1), 1), lambda comm: comm.receive(np.ones(1), 1, tag=1)),
    "send": (lambda comm: comm.receive(np.ones(1), 1), lambda comm: comm.send(np.ones(1 << 20), 1)),
    "queued": (lambda comm: comm.barrier(), lambda comm: comm.start.barrier().wait()),
    "inline job": (lambda comm: comm.start.barrier().wait(), lambda comm: comm.barrier()),
    "wait_all": (lambda comm: comm.start.barrier().wait(), lambda comm: comm.wait_all()),
    "close": (lambda comm: comm.start.barrier().wait(), lambda comm: comm.close()),
}


@pytest.mark.parametrize("call_name", CALLS_BEHIND_THREAD)
def test_sigint_interrupts_call_behind_other_thread(call_name):
    first_call, second_call = CALLS_BEHIND_THREAD[call_name]

    def run_rank(comm):
        def run_first_call():
            with contextlib.suppress(ringleader.Error):
                first_call(comm)

        if comm.rank == 0:
            threading.Thread(target=run_first_call, daemon=True).start()
            time.sleep(0.1)
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                second_call(comm)
            comm.abort("test finished")

    run_job(2, run_rank, timeout=1000)


def test_sigint_interrupts_join():
    source = f"""
        import ringleader
        ringleader.join(coordinator="127.0.0.1:{find_free_port()}", world_size=2)
    """
    process = start_process(*make_script_command(source))
    assert "waiting" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in wait_for_process(process, -signal.SIGINT)[1]


def test_call_in_signal_handler_raises_without_deadlock():
    def run_rank(comm):
        if comm.rank == 0:
            signal.signal(signal.SIGALRM, lambda *_: comm.barrier())
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(RuntimeError, match="a signal handler cannot"):
                comm.barrier()

    run_job(2, run_rank)


def test_exit_waits_for_asynchronous_calls():
    source = """
        import sys, time, numpy as np, ringleader
        comm = ringleader.join()
        data = np.full(1 << 20, comm.rank + 1)
        if comm.rank == 0:
            comm.start.all_reduce(data)
            comm.spawn(lambda: sys.stdout.write("callback\\n"))
        else:
            time.sleep(0.5)
            comm.all_reduce(data)
            sys.stdout.write(f"{data[-1]}\\n")
    """
    output, stderr = run_command(*make_launcher_command(2, *make_script_command(source)))
    assert (sorted(output.split()), stderr) == (["3", "callback"], "")


def test_uncaught_exception_exits_without_waiting_for_calls():
    source = """
        import numpy as np, ringleader
        comm = ringleader.join()
        if comm.rank == 0:
            comm.start.barrier()
            comm.spawn(print)
            raise ValueError("broken")
        try:
            comm.receive(np.ones(1), 0)
        except ringleader.RankLostError as error:
            print("lost", error.rank)
    """
    output, stderr = run_command(*make_launcher_command(2, *make_script_command(source)), expected_status=1)
    assert output == "lost 0\n"
    assert "ValueError: broken" in stderr


def test_exit_does_not_wait_for_blocked_daemon_thread():
    source = """
        import threading, time, numpy as np, ringleader
        comm = ringleader.join()
        if comm.rank == 0:
            threading.Thread(target=comm.barrier, daemon=True).start()
        time.sleep(0.3 + comm.rank)
    """
    assert run_command(*make_launcher_command(2, *make_script_command(source)))[1] == ""


def test_forked_child_raises_closed_error_and_does_not_affect_parent():
    source = """
        import os, sys, numpy as np, ringleader
        comm, data = ringleader.join(), np.ones(2)
        pending = comm.start.receive(np.ones(1), 1 - comm.rank)
        if os.fork() == 0:
            for call in (comm.barrier, pending.wait):
                try:
                    call()
                except ringleader.ClosedError as error:
                    assert "forked" in str(error)
                else:
                    sys.exit(1)
            with ringleader.Config(world_size=1, rank=0, job=f"child {os.getpid()}").join() as child_comm:
                child_comm.barrier()
            sys.exit(0)
        assert os.wait()[1] == 0
        comm.send(np.ones(1), 1 - comm.rank)
        pending.wait()
        comm.all_reduce(data)
        sys.stdout.write(f"{data[0]}\\n")
    """
    assert run_command(*make_launcher_command(2, *make_script_command(source))) == ("2.0\n2.0\n", "")
