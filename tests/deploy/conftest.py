"""Fixtures that put the built binary on PATH, set a per-test token, and terminate spawned processes."""

import os
import secrets
from contextlib import ExitStack

import pytest
from prerequisites import BINARY
from processes import Process


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    assert BINARY.exists(), f"{BINARY} does not exist; run `cargo build` first"
    for name in [name for name in os.environ if name.startswith("RINGLEADER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RINGLEADER_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("PATH", str(BINARY.parent), prepend=os.pathsep)


@pytest.fixture
def process_factory():
    def print_output(process):
        print(process.args, process.read_output()[-3000:], sep="\n")  # Shown by pytest on failure.

    def start_process(*command, **variables):
        process = exit_stack.enter_context(Process(*command, variables=variables))
        exit_stack.callback(print_output, process)
        return process

    with ExitStack() as exit_stack:
        yield start_process
