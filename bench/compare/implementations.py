"""Configures and launches each library under comparison.

No single configuration is fastest for a peer library at every size, so each peer runs in several and its
fastest result is reported. The first is its stock configuration. Ringleader runs only with its defaults.
"""

import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Protocol

from processes import Process

from . import install
from .commands import BenchmarkError, Command, run_concurrently
from .network import CORES, Network
from .suites import GLOO, INTEL_MPI, MPICH, OPEN_MPI, RINGLEADER, Interface

# Make glibc retain freed memory. Peer libraries allocate scratch buffers in every call, and would otherwise
# incur their page faults each time.
MALLOC_RETAIN_ENV = {"GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}"}


@dataclass(frozen=True)
class BenchmarkParameters:
    """The arguments of every benchmark program. `ops`, `dtypes` and `sizes` are comma-separated lists."""

    ops: str
    dtypes: str
    sizes: str
    seconds: float
    flags: tuple[str, ...]
    """Extra flags that are passed only to Ringleader."""

    def to_argv(self) -> list[str]:
        return [self.ops, self.dtypes, self.sizes, str(self.seconds)]


Runners = dict[str, Callable[[BenchmarkParameters], str]]
"""Maps a configuration name to a function that runs the benchmark and returns its JSON lines."""


class Implementation(Protocol):
    name: str
    version: str

    def get_runners(self, network: Network) -> Runners: ...


def get_pinning_options(network: Network) -> dict[str, bool]:
    """Maps a configuration name suffix to whether ranks are pinned. If oversubscribed, both are measured."""
    return {"": False, ", pinned": True} if network.is_oversubscribed else {"": True}


def make_pinning_prefix(rank: int, is_pinned: bool) -> list[str]:
    return ["taskset", "--cpu-list", str(CORES[rank % len(CORES)])] if is_pinned else []


def parse_version(version_output: str) -> str:
    version_match = re.search(r"\d+(\.\d+)+", version_output)
    return version_match[0] if version_match else "of unknown version"


class Ringleader:
    name = RINGLEADER

    def __init__(self, program: Path, interface: Interface, get_python: Callable[[], Path]) -> None:
        self.program, self.interface = program, interface
        self.version = parse_version(run_concurrently([Command([program, "--version"])]))
        if interface is Interface.CANDLE:
            self.client_program = install.build_candle_example()
        elif interface is not Interface.RUST:
            self.client_program = install.install_ringleader_package(get_python())

    def get_runners(self, network: Network) -> Runners:
        return {"stock": partial(self.run_benchmark, network)}

    def run_benchmark(self, network: Network, parameters: BenchmarkParameters) -> str:
        first_host, env = network.ranks[0], {"RINGLEADER_TOKEN": secrets.token_hex(32)}
        coordinator_argv = ["coordinator", "--listen", f"{first_host.address}:0", "--http", "127.0.0.1:0"]
        coordinator_argv = [*first_host.command_prefix, self.program, *coordinator_argv]
        with Process(*coordinator_argv, variables=env, stdout=PIPE, stderr=STDOUT) as server:
            assert server.stdout
            startup_line = server.stdout.readline()
            address = re.search(r"(?<=^Listening on )[\d.]+:\d+", startup_line)
            if not address:
                raise BenchmarkError(
                    f"expected 'Listening on ADDR:PORT' from the coordinator, got: {startup_line}"
                )
            env["RINGLEADER_COORDINATOR"] = address[0]
            match self.interface:
                case Interface.RUST:
                    argv = [
                        self.program,
                        "bench",
                        "--json",
                        "--op",
                        parameters.ops,
                        "--dtype",
                        parameters.dtypes,
                    ]
                    argv += [
                        "--sizes",
                        parameters.sizes,
                        "--time",
                        f"{round(parameters.seconds * 1000)}ms",
                        *parameters.flags,
                    ]
                case Interface.CANDLE:
                    argv = [
                        self.client_program,
                        "--sizes",
                        parameters.sizes,
                        "--seconds",
                        str(parameters.seconds),
                    ]
                case _:
                    library = "numpy" if self.interface is Interface.NUMPY else "ringleader"
                    return run_python_benchmark(
                        self.client_program, library, env, network, [], False, parameters
                    )
            env["RINGLEADER_WORLD_SIZE"] = str(len(network.ranks))
            return run_concurrently(
                [
                    Command([*host.command_prefix, *argv], env | {"RINGLEADER_RANK": str(rank)})
                    for rank, host in enumerate(network.ranks)
                ]
            )


class Gloo:
    name = GLOO

    def __init__(self, python: Path) -> None:
        self.run_benchmark = partial(run_python_benchmark, python, "gloo", MALLOC_RETAIN_ENV)
        version_output = run_concurrently([Command([python, "-c", "import torch; print(torch.__version__)"])])
        self.version = f"of PyTorch {parse_version(version_output)}"

    def get_runners(self, network: Network) -> Runners:
        # When oversubscribed, Gloo's I/O thread preempts the thread that holds the lock it needs, and spins
        # for a full time slice. SCHED_BATCH disables wake-up preemption.
        runners: Runners = {"stock": partial(self.run_benchmark, network, [], False)}
        for suffix, is_pinned in get_pinning_options(network).items():
            runners[f"batch{suffix}"] = partial(
                self.run_benchmark, network, ["chrt", "--batch", "0"], is_pinned
            )
        return runners


def run_python_benchmark(
    python: Path,
    library: str,
    env: dict[str, str],
    network: Network,
    scheduler_prefix: list[str],
    is_pinned: bool,
    parameters: BenchmarkParameters,
) -> str:
    program = [str(python), str(install.PEERS_DIRECTORY / "from_python.py"), library, *parameters.to_argv()]
    with tempfile.TemporaryDirectory() as directory:
        # OMP_NUM_THREADS=1 matches torchrun's default.
        env = env | {"OMP_NUM_THREADS": "1", "BENCH_STORE": f"{directory}/store"}
        env["WORLD_SIZE"] = str(len(network.ranks))
        return run_concurrently(
            [
                Command(
                    [
                        *host.command_prefix,
                        *scheduler_prefix,
                        *make_pinning_prefix(rank, is_pinned),
                        *program,
                    ],
                    env | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": host.interface},
                )
                for rank, host in enumerate(network.ranks)
            ]
        )


class Mpi:
    """Base class for MPIs. Pins ranks with taskset: launchers in two namespaces would pick the same core."""

    name: str

    def __init__(self, tools: install.MpiTools, env: dict[str, str]) -> None:
        self.tools, self.env = tools, env
        self.program = install.build_mpi_benchmark(self.name, tools, env)
        self.version = parse_version(tools.get_version_output())

    def get_launcher_configs(self, network: Network) -> Iterator[tuple[str, Command]]:
        """Yields each configuration's name, with the launcher's options and environment variables."""
        raise NotImplementedError

    def get_runners(self, network: Network) -> Runners:
        return {
            name + suffix: partial(self.run_benchmark, network, launcher_config, is_pinned)
            for name, launcher_config in self.get_launcher_configs(network)
            for suffix, is_pinned in get_pinning_options(network).items()
        }

    def run_benchmark(
        self, network: Network, launcher_config: Command, is_pinned: bool, parameters: BenchmarkParameters
    ) -> str:
        argv = [*network.ranks[0].command_prefix, self.tools.launcher, *launcher_config.argv]
        for rank, host in enumerate(network.ranks):
            argv += [":", "-n", "1"] if rank else ["-n", "1"]
            argv += ["--host", host.address] if network.get_host_count() > 1 else []
            argv += [*make_pinning_prefix(rank, is_pinned), self.program, *parameters.to_argv()]
        return run_concurrently([Command(argv, MALLOC_RETAIN_ENV | self.env | dict(launcher_config.env))])


class OpenMpi(Mpi):
    name = OPEN_MPI

    def __init__(self) -> None:
        super().__init__(install.find_or_install_mpi("openmpi", "=5", ("Open MPI", "OpenRTE")), {})
        self.has_ucx = "pml: ucx" in run_concurrently([Command([self.tools.launcher.with_name("ompi_info")])])

    def get_launcher_configs(self, network: Network) -> Iterator[tuple[str, Command]]:
        def make_config(env: dict[str, str], **mca_parameters: str) -> Command:
            argv = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            mca_parameters["mpi_yield_when_idle"] = str(int(network.is_oversubscribed))
            return Command(
                argv + [argument for pair in mca_parameters.items() for argument in ("--mca", *pair)], env
            )

        if network.get_host_count() > 1:
            shell = str(install.PEERS_DIRECTORY / "remote-shell")
            yield "stock", make_config({"BENCH_NETWORK": network.name}, pml="ob1", plm_rsh_agent=shell)
            return
        yield "stock", make_config({})
        if self.has_ucx:
            yield (
                "UCX",
                make_config({"UCX_TLS": "self,sm"}, pml="ucx", pml_ucx_tls="any", pml_ucx_devices="any"),
            )


def make_hydra_config(network: Network, **env: str) -> Command:
    """Returns the options for Hydra, the launcher of MPICH and Intel MPI."""
    if network.get_host_count() > 1:
        raise BenchmarkError(
            f"MPICH and Intel MPI are configured for 1 host, got {network.get_host_count()}; "
            "remove them from this suite"
        )
    return Command(["-launcher", "fork", "-localhost", network.ranks[0].address], env)


class Mpich(Mpi):
    name = MPICH

    def __init__(self) -> None:
        super().__init__(install.find_or_install_mpi("mpich", "", ("HYDRA",)), {"UCX_TLS": "self,sm"})

    def get_launcher_configs(self, network: Network) -> Iterator[tuple[str, Command]]:
        yield "stock", make_hydra_config(network)
        yield "UCX", make_hydra_config(network, MPIR_CVAR_NOLOCAL="1")


class IntelMpi(Mpi):
    name = INTEL_MPI

    def __init__(self) -> None:
        prefix = install.BUILD_DIRECTORY / "intel-mpi"
        env = {"I_MPI_ROOT": str(prefix), "I_MPI_FABRICS": "shm", "I_MPI_PIN": "0"}
        super().__init__(install.install_intel_mpi(prefix), env)

    def get_launcher_configs(self, network: Network) -> Iterator[tuple[str, Command]]:
        # I_MPI_WAIT_MODE=1 makes a waiting rank yield its core instead of spinning.
        yield (
            "stock",
            make_hydra_config(network, I_MPI_WAIT_MODE="1")
            if network.is_oversubscribed
            else make_hydra_config(network),
        )


MPI_IMPLEMENTATIONS: dict[str, Callable[[], Implementation]] = {
    peer.name: peer for peer in (OpenMpi, Mpich, IntelMpi)
}
