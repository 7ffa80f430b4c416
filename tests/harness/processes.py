"""The process harness of the Python tests, the deployment tests and the benchmarks."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import suppress

TIMEOUT_SECONDS = 60
GRACE_PERIOD_SECONDS = 5


class ProcessError(Exception):
    """A process could not start, timed out, or exited with an unexpected status."""


class Process(subprocess.Popen):
    """A child in its own process group, which is terminated when the `with` block exits.

    `variables` are added to its environment, and `options` are those of `Popen`. Unless they redirect stdout
    and stderr, both are written to the log that `read_output` returns.
    """

    def __init__(self, *command, variables=None, **options):
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        defaults = {
            "env": os.environ | {name: str(value) for name, value in (variables or {}).items()},
            "stdin": subprocess.DEVNULL,
            "stdout": self.log,
            "stderr": self.log,
            "text": True,
            "start_new_session": True,
        }
        try:
            super().__init__(list(map(str, command)), **defaults | options)
        except OSError as error:
            self.log.close()
            raise ProcessError(f"cannot start {command[0]}: {error.strerror}") from error

    def __exit__(self, *exception):
        self.terminate_group()
        self.log.close()
        super().__exit__(*exception)

    def terminate_group(self):
        # Send SIGTERM before SIGKILL, so that a launcher can terminate ranks in other process groups.
        for termination_signal in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if self.poll() is None:
                    os.killpg(self.pid, termination_signal)
                    self.wait(GRACE_PERIOD_SECONDS)

    def read_output(self):
        descriptor = self.log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def wait_for_exit(self, expected_status=0, timeout=TIMEOUT_SECONDS):
        """Waits for an exit with `expected_status`, and returns the piped stdout and stderr."""
        try:
            outputs = self.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as error:
            partial_outputs = [data.decode(errors="replace") for data in (error.stdout, error.stderr) if data]
            raise self.make_error(f"timed out after {timeout} s", partial_outputs) from None
        if self.returncode != expected_status:
            raise self.make_error(
                f"exited with status {self.returncode}, expected {expected_status}", outputs
            )
        return outputs

    def wait_for_success(self):
        """Waits for an exit with status 0, and returns the log."""
        self.wait_for_exit()
        return self.read_output()

    def make_error(self, reason, pipe_outputs=()):
        output = "".join(filter(None, pipe_outputs)) + self.read_output()
        return ProcessError(f"`{shlex.join(self.args)}` {reason}:\n{output}")


def run_command(*command, **variables):
    """Runs `command` with the additional environment `variables`, and returns its stdout and stderr."""
    with Process(*command, variables=variables) as process:
        return process.wait_for_success().strip()


def wait_until(predicate, description):
    """Polls `predicate` and returns its first truthy result. OSError (server not ready) counts as false."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with suppress(OSError):
            if result := predicate():
                return result
        time.sleep(0.1)
    raise AssertionError(f"timed out after {TIMEOUT_SECONDS} s waiting for {description}")
