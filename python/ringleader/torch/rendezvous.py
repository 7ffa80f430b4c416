"""How the ranks of a process group find one job at one coordinator, through PyTorch's store.

Anyone who reaches the store can read it, so it carries an address and a job's name, never the token.
"""

import itertools
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .. import Communicator, Config, JoinError

# Stands for the host by which each rank reaches the store.
STORE_HOST = ""

_worlds = itertools.count()


def join(store: Store, rank: int, size: int, timeout: float, is_default_group: bool) -> Communicator:
    """Rank 0 names the job, and hosts its coordinator unless `RINGLEADER_COORDINATOR` names one."""
    meeting = _Meeting(PrefixStore("ringleader", store), timeout)
    # A launcher knows the job by the name that it gave. Any other job gets a name of its own, so that
    # two of them at one coordinator never mix.
    is_launched = any(os.environ.get(f"RINGLEADER_{name}") for name in ("JOB", "WORLD_SIZE"))
    keeps_name = is_default_group and next(_worlds) == 0 and is_launched

    def configure(job: str | None, coordinator: str | None) -> Config:
        return Config(job=job, coordinator=coordinator, world_size=size, rank=rank, timeout=timeout)

    if rank != 0:
        job, host, port = json.loads(meeting.ask(rank, _network()))
        if port is None:
            return configure(job, None).join()
        host = host or _store_host(store) or "localhost"
        return configure(job, f"[{host}]:{port}" if ":" in host else f"{host}:{port}").join()

    job = None if keeps_name else f"{os.environ.get('RINGLEADER_JOB') or 'torch'}-{secrets.token_hex(4)}"
    config, host, port = configure(job, None), None, None
    networks = meeting.hear(size)
    if not os.environ.get("RINGLEADER_COORDINATOR"):
        is_local = all(network == _network() for network in networks)
        listen, host = ("127.0.0.1", "127.0.0.1") if is_local else _addresses(store)
        port = config.host_coordinator(f"{listen}:0")
    meeting.answer(json.dumps([job, host, port]))
    return config.join()


class _Meeting:
    """Every other rank asks rank 0, which answers.

    A store can outlive a job, or an attempt at it that was killed at any point. So the questions go
    under a key that rank 0 has just drawn, and each answer under a key that its asker has.
    """

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout
        self._key = secrets.token_hex(8)
        self._askers: list[str] = []

    def ask(self, rank: int, question: str) -> bytes:
        def is_answered() -> bool:
            if self._store.check(["latest"]):
                key = f"{self._store.get('latest').decode()}/{rank}"
                if not self._store.check([key]):
                    self._store.set(key, f"{self._key} {question}")
            return self._store.check([self._key])

        self._wait(is_answered, lambda: "rank 0, or a rank that it waits for,")
        return self._store.get(self._key)

    def hear(self, size: int) -> list[str]:
        keys = [f"{self._key}/{rank}" for rank in range(1, size)]
        self._store.set("latest", self._key)

        def missing() -> str:
            ranks = [rank for rank, key in enumerate(keys, 1) if not self._store.check([key])]
            return f"ranks {ranks[:8]}"

        self._wait(lambda: not keys or self._store.check(keys), missing)
        questions = [self._store.get(key).decode().split(" ", 1) for key in keys]
        self._askers = [asker for asker, _ in questions]
        return [question for _, question in questions]

    def answer(self, answer: str) -> None:
        for asker in self._askers:
            self._store.set(asker, answer)

    def _wait(self, is_done: Callable[[], bool], missing: Callable[[], str]) -> None:
        """Polls, because the store's own wait does not see Ctrl-C."""
        started = time.monotonic()
        while not is_done():
            waited = time.monotonic() - started
            if waited > self._timeout:
                raise JoinError(f"timeout after {self._timeout:g} s: {missing()} never arrived")
            time.sleep(min(0.002 + waited / 20, 0.5))


def _network() -> str:
    """The same for processes that reach each other on the loopback address."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"


def _store_host(store: Store) -> str | None:
    if isinstance(store, PrefixStore):
        store = store._underlying_non_prefix_store  # type: ignore[attr-defined]
    return store.host if isinstance(store, TCPStore) else os.environ.get("MASTER_ADDR")


def _addresses(store: Store) -> tuple[str, str]:
    """Where rank 0 listens for ranks on other hosts, and the host that it tells them."""
    everywhere = "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"
    store_host = _store_host(store)
    if store_host is None:
        return everywhere, socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # This only asks the kernel for a route, and sends nothing.
        probe.connect(address)
        own = probe.getsockname()[0]
    return everywhere, STORE_HOST if own == address[0] or own.startswith("127.") else own
