"""Isolates the environment variables of each test."""

import os
import secrets

import pytest

os.environ["OMP_NUM_THREADS"] = "1"
pytest.register_assert_rewrite("ranks")


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RINGLEADER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("RINGLEADER_TOKEN", secrets.token_hex(32))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
