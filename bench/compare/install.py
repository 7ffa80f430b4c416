"""Builds or installs the programs to compare under `target/`, reusing existing installations."""

import os
import platform
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .commands import Command, UnavailableError, run_command, run_concurrently

ROOT = Path(__file__).resolve().parents[2]
PEERS_DIRECTORY = ROOT / "bench/peers"
BUILD_DIRECTORY = ROOT / "target/bench"


@dataclass(frozen=True)
class MpiTools:
    compiler: Path
    launcher: Path

    @staticmethod
    def from_prefix(prefix: Path) -> "MpiTools":
        return MpiTools(prefix / "bin/mpicc", prefix / "bin/mpiexec")

    def get_version_output(self) -> str:
        return run_concurrently([Command([self.launcher, "--version"])])


def build_ringleader() -> Path:
    target_directory = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
    run_command(
        "cargo",
        "build",
        "--release",
        "--manifest-path",
        ROOT / "Cargo.toml",
        "--target-dir",
        target_directory,
    )
    return target_directory / "release/ringleader"


def build_candle_example() -> Path:
    """Builds with the dev profile, which the integrations workspace configures with optimisation."""
    target_directory, manifest = ROOT / "target/integrations", ROOT / "integrations/Cargo.toml"
    run_command(
        "cargo", "build", "--example", "bench", "--manifest-path", manifest, "--target-dir", target_directory
    )
    return target_directory / "debug/examples/bench"


@cache
def install_ringleader_package(python: Path) -> Path:
    run_command(python, "-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", ROOT)
    return python


def find_or_install_mpi(package: str, version_constraint: str, version_markers: tuple[str, ...]) -> MpiTools:
    """`version_markers` are substrings that identify this MPI in the output of `mpiexec --version`."""
    prefix = BUILD_DIRECTORY / package
    tools = MpiTools.from_prefix(prefix)
    if not tools.launcher.exists() and shutil.which("micromamba"):
        channel = ("--override-channels", "--channel", "conda-forge")
        run_command(
            "micromamba",
            "create",
            "--yes",
            "--quiet",
            "--prefix",
            prefix,
            *channel,
            package + version_constraint,
        )
    if tools.launcher.exists():
        return tools
    # Debian installs each MPI's programs with its name as a suffix.
    for suffix in (f".{package}", ""):
        compiler, launcher = shutil.which(f"mpicc{suffix}"), shutil.which(f"mpiexec{suffix}")
        if compiler and launcher:
            tools = MpiTools(Path(compiler), Path(launcher))
            if any(marker in tools.get_version_output() for marker in version_markers):
                return tools
    raise UnavailableError(f"put micromamba on the PATH, or install the system's {package} with its headers")


def install_intel_mpi(prefix: Path) -> MpiTools:
    if platform.machine() != "x86_64":
        raise UnavailableError(f"Intel MPI requires x86_64, got {platform.machine()}")
    prepare_venv(prefix, "impi-rt", "impi-devel")
    return MpiTools.from_prefix(prefix)


def build_mpi_benchmark(name: str, tools: MpiTools, env: dict[str, str]) -> Path:
    program = BUILD_DIRECTORY / f"mpi-{name.lower().replace(' ', '-')}"
    # conda-forge's wrappers default to a compiler that is not installed, and MPICH's wrapper sets no rpath.
    compiler_env = dict.fromkeys(("OMPI_CC", "MPICH_CC", "I_MPI_CC"), os.environ.get("CC", "cc"))
    rpath = f"-Wl,-rpath,{tools.compiler.parents[1] / 'lib'}"
    run_command(
        tools.compiler,
        "-O2",
        "-Wall",
        "-Wextra",
        rpath,
        PEERS_DIRECTORY / "mpi.c",
        "-o",
        program,
        **compiler_env,
        **env,
    )
    return program


def prepare_venv(environment: Path, *packages: str) -> Path:
    """Creates the virtual environment and installs `packages` if needed. Returns its interpreter."""
    python = environment / "bin/python"
    if not python.exists():
        run_command(sys.executable, "-m", "venv", environment)
    if missing := [package for package in packages if not get_package_version(environment, package)]:
        run_command(python, "-m", "pip", "install", "--quiet", *missing)
    return python


def get_package_version(environment: Path, package: str) -> str | None:
    records = environment.glob(f"lib/python*/site-packages/{package.replace('-', '_')}-*.dist-info")
    return next((record.stem.partition("-")[2] for record in records), None)
