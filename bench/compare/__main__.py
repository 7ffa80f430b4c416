"""The command-line interface of `bench/run`."""

import argparse
import json
import os
import signal
import sys
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path

from processes import ProcessError

from . import install, report, rounds
from .commands import BenchmarkError, UnavailableError
from .implementations import MPI_IMPLEMENTATIONS, Gloo, Implementation, Ringleader
from .ratios import Timings
from .suites import GLOO, SUITES, Suite


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_suite_name(name: str) -> list[Suite]:
    if matching_suites := [suite for suite in SUITES if name in (suite.name, "all")]:
        return matching_suites
    raise argparse.ArgumentTypeError(f"unknown suite {name!r}; expected `all` or a name from --help")


def parse_arguments() -> argparse.Namespace:
    suite_lines = [f"  {suite.name:19} {suite.title}{' (default)' * suite.is_default}" for suite in SUITES]
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Benchmarks Ringleader and other libraries on the same workload, in interleaved rounds.",
        epilog="\n".join(["suites:", *suite_lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_argument = parser.add_argument
    add_argument(
        "suites", nargs="*", type=parse_suite_name, metavar="SUITE", help="the suites to run, or `all`"
    )
    add_argument(
        "--rounds",
        type=parse_positive_int,
        default=9,
        metavar="N",
        help="number of rounds; the fastest is reported (default: 9)",
    )
    add_argument(
        "--time-ms",
        type=parse_positive_int,
        default=40,
        metavar="MS",
        help="measurement time per size (default: 40)",
    )
    add_argument(
        "--ringleader", type=Path, metavar="PATH", help="measure this program instead of building one"
    )
    add_argument(
        "--python", type=Path, metavar="PATH", help="use this interpreter's PyTorch instead of installing one"
    )
    add_argument(
        "--write",
        action="store_true",
        help="rewrite these suites' tables in docs/performance.md, and the plot",
    )
    return parser.parse_args()


def get_python(python_override: Path | None) -> Path:
    return python_override or install.prepare_venv(install.ROOT / "target/venv", "torch", "numpy")


@cache
def load_peer(name: str, python_override: Path | None) -> Implementation | None:
    try:
        return Gloo(get_python(python_override)) if name == GLOO else MPI_IMPLEMENTATIONS[name]()
    except UnavailableError as error:
        print(f"Skipped {name}: {error}.\n")
        return None


def run_suite(suite: Suite, implementations: list[Implementation], arguments: argparse.Namespace) -> None:
    samples = rounds.collect_samples(suite, implementations, arguments.rounds, arguments.time_ms / 1000)
    versions = [f"{implementation.name} {implementation.version}" for implementation in implementations]
    environment_summary = (
        f"`bench/run {suite.name} --rounds {arguments.rounds} --time-ms {arguments.time_ms}` "
        f"on {report.describe_hardware()}.\n{', '.join(versions)}."
    )
    samples_path = install.BUILD_DIRECTORY / f"{time.strftime('%Y%m%d-%H%M%S')}-{suite.name}.json"
    samples_path.write_text(
        json.dumps({"conditions": environment_summary, "samples": list(map(asdict, samples))}, indent=1)
    )
    print(f"The samples are in {samples_path}", file=sys.stderr)
    text = report.render_section(suite, Timings(samples), environment_summary)
    print(text, end="\n\n", flush=True)
    if arguments.write:
        report.write_section(suite, text)


def main() -> None:
    arguments = parse_arguments()
    suites = [suite for selection in arguments.suites for suite in selection] or [
        suite for suite in SUITES if suite.is_default
    ]
    install.BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    program = arguments.ringleader.resolve() if arguments.ringleader else install.build_ringleader()

    def load_implementations(suite: Suite) -> list[Implementation]:
        ringleader = Ringleader(program, suite.interface, lambda: get_python(arguments.python))
        return [ringleader, *filter(None, (load_peer(name, arguments.python) for name in suite.peers))]

    # Install all implementations first, so that no installation runs between measurements.
    plan = [(suite, load_implementations(suite)) for suite in suites]
    for suite, implementations in plan:
        try:
            run_suite(suite, implementations, arguments)
        except UnavailableError as error:
            print(f"Skipped {suite.name}: {error}.\n")
    if arguments.write:
        report.draw_plot()


if __name__ == "__main__":
    # Convert signals to SystemExit, so that cleanup terminates the children and deletes the namespaces.
    for termination_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(termination_signal, lambda number, _: sys.exit(128 + number))
    # Ringleader is measured with its defaults.
    for name in [name for name in os.environ if name.startswith("RINGLEADER_")]:
        del os.environ[name]
    try:
        main()
    except (BenchmarkError, ProcessError) as error:
        sys.exit(f"bench/run: {error}")
