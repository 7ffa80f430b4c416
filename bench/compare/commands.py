"""Runs the commands of a benchmark with a timeout."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from processes import Process

JOB_TIMEOUT_SECONDS = 900
# Long enough that polling takes negligible CPU time from the ranks.
POLL_INTERVAL_SECONDS = 0.1


class BenchmarkError(Exception):
    """A fatal error that aborts the benchmark run."""


class UnavailableError(Exception):
    """A prerequisite of one peer library or suite is missing. Only that library or suite is skipped."""


@dataclass(frozen=True)
class Command:
    argv: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)


def run_concurrently(commands: Sequence[Command]) -> str:
    """Runs `commands` concurrently and returns their stdout. If one fails, terminates the others."""
    with tempfile.TemporaryFile("a+") as stdout_file, ExitStack() as stack:

        def read_stdout() -> str:
            stdout_file.seek(0)
            return stdout_file.read()

        processes = [
            stack.enter_context(Process(*command.argv, variables=command.env, stdout=stdout_file))
            for command in commands
        ]
        deadline = time.monotonic() + JOB_TIMEOUT_SECONDS
        while any(process.poll() != 0 for process in processes):
            for process in processes:
                if process.poll():
                    raise process.make_error(f"exited with status {process.returncode}", [read_stdout()])
                if process.returncode is None and time.monotonic() > deadline:
                    raise process.make_error(f"timed out after {JOB_TIMEOUT_SECONDS} s", [read_stdout()])
            time.sleep(POLL_INTERVAL_SECONDS)
        return read_stdout()


def run_command(*argv: str | Path, **env: str) -> None:
    """Runs a setup command. Its stdout is redirected to stderr, because stdout is for the result tables."""
    with Process(*argv, variables=env, stdout=sys.stderr, stderr=None) as process:
        process.wait_for_exit(timeout=None)
