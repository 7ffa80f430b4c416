"""Gives a rank in a `multiprocessing` child the exit of any other rank.

A forked child ends with `os._exit`, which runs no exit handler. Its last messages would be lost, and so
would an error that the program was never given.
"""

import os
import sys
from collections.abc import Callable
from typing import NoReturn

_registered_pid: int | None = None

# Run at the exit of every rank, before the library looks for unreported errors.
exit_callbacks: list[Callable[[], None]] = []


def run_exit_callbacks() -> None:
    for callback in exit_callbacks:
        callback()


def register_exit_hook(finish_process: Callable[[bool], None]) -> None:
    """Makes a `multiprocessing` child call `finish_process(has_failed)` last, if this process is one."""
    global _registered_pid
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None or multiprocessing.parent_process() is None or _registered_pid == os.getpid():
        return
    _registered_pid = os.getpid()
    # Finalizers run when the target has returned, but before other threads end and the status is known.
    multiprocessing.util.Finalize(None, _wrap_exit, (finish_process,), exitpriority=0)


def _wrap_exit(finish_process: Callable[[bool], None]) -> None:
    exit_immediately = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        try:
            finish_process(status != 0)
        except BaseException as error:
            if status == 0:
                status = 1
                message = f"exiting with status 1, because of an error that was never reported: {error!r}"
                print(f"ringleader: {message}", file=sys.stderr)
        finally:
            try:
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                exit_immediately(status)

    os._exit = finish_and_exit
