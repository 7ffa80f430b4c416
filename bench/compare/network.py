"""The benchmark topology: the local host, or hosts simulated by network namespaces on a bridge."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from processes import ProcessError

from .commands import UnavailableError, run_command

CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Layout:
    ranks_per_host: tuple[int, ...]
    mtu: int = 1500
    rate: str | None = None
    """The egress rate limit of each host, in `tc` syntax."""
    min_cores: int = 1


@dataclass(frozen=True)
class Host:
    address: str
    interface: str
    command_prefix: tuple[str, ...]
    """The argv prefix that runs a command in this host's network namespace."""


@dataclass(frozen=True)
class Network:
    name: str
    ranks: list[Host]
    """The host of each rank, indexed by rank."""

    def get_host_count(self) -> int:
        return len(set(self.ranks))

    @property
    def is_oversubscribed(self) -> bool:
        return len(self.ranks) > len(CORES)


@contextmanager
def create_network(layout: Layout) -> Iterator[Network]:
    if len(CORES) < layout.min_cores:
        raise UnavailableError(f"the suite requires {layout.min_cores} cores, got {len(CORES)}")
    name = f"bench{secrets.token_hex(4)}"
    with ExitStack() as stack:
        if len(layout.ranks_per_host) == 1:
            hosts = [Host("127.0.0.1", "lo", ())]
        else:
            add_switch(stack, name)
            hosts = [add_host(stack, name, index, layout) for index in range(len(layout.ranks_per_host))]
        yield Network(name, [host for host, ranks in zip(hosts, layout.ranks_per_host) for _ in range(ranks)])


def add_namespace(stack: ExitStack, name: str) -> None:
    run_command("ip", "netns", "add", name)
    # Deleting the namespace also deletes its network devices.
    stack.callback(run_command, "ip", "netns", "delete", name)


def add_switch(stack: ExitStack, switch: str) -> None:
    """Creates the bridge in a separate namespace, so that the machine's forwarding rules do not apply."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        raise UnavailableError("multi-host suites require root and iproute2")
    try:
        add_namespace(stack, switch)
    except ProcessError as error:
        raise UnavailableError(f"multi-host suites require network namespaces: {error}") from error
    run_command("ip", "-n", switch, "link", "add", "switch", "up", "type", "bridge")


def add_host(stack: ExitStack, switch: str, index: int, layout: Layout) -> Host:
    address, interface, port = f"10.0.0.{index + 1}", "eth0", f"port{index}"
    # bench/peers/remote-shell depends on this namespace name format.
    namespace = f"{switch}-{address}"
    add_namespace(stack, namespace)
    run_command(*f"ip -n {switch} link add {port} type veth peer name {interface} netns {namespace}".split())
    run_command(*f"ip -n {switch} link set {port} master switch".split())
    run_command(*f"ip -n {namespace} address add {address}/24 dev {interface}".split())
    run_command(*f"ip -n {namespace} link set lo up".split())
    for device_namespace, device in ((switch, port), (namespace, interface)):
        run_command(*f"ip -n {device_namespace} link set {device} mtu {layout.mtu} up".split())
    if layout.rate:
        qdisc = f"tbf rate {layout.rate} burst 128k latency 10ms"
        run_command(*f"tc -n {namespace} qdisc add dev {interface} root {qdisc}".split())
    return Host(address, interface, ("ip", "netns", "exec", namespace))
