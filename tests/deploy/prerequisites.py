"""Repository paths, and checks for the programs and privileges that tests require."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BINARY = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/ringleader"


def skip_or_fail(reason):
    """Skips the test, or fails it in CI, where a missing prerequisite indicates a broken setup."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            skip_or_fail(f"{program} is not installed")


def require_root():
    if os.geteuid() != 0:
        skip_or_fail("the test requires root")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
