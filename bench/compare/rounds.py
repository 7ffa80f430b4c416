"""Runs one suite in interleaved rounds, and rejects samples that are incorrect or not comparable."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from . import network
from .commands import BenchmarkError
from .implementations import BenchmarkParameters, Implementation
from .suites import GLOO, RINGLEADER, Interface, Suite

# Limits Gloo's rounds on one host, where it takes most of the run time and is always slower than MPI.
GLOO_ROUNDS_WITH_MPI = 2


class BenchmarkCase(NamedTuple):
    op: str
    dtype: str
    bytes: int


@dataclass(frozen=True)
class Sample:
    """One JSON line from a benchmark program, with the library, configuration and round that produced it."""

    library: str
    setup: str
    round: int
    op: str
    dtype: str
    bytes: int
    world: int
    time_us: float
    wrong: int
    links: list[str]

    def get_case(self) -> BenchmarkCase:
        return BenchmarkCase(self.op, self.dtype, self.bytes)


def collect_samples(
    suite: Suite, implementations: Sequence[Implementation], round_count: int, seconds: float
) -> list[Sample]:
    sizes = ",".join(map(str, suite.sizes))
    parameters = BenchmarkParameters(
        ",".join(suite.ops), ",".join(suite.dtypes), sizes, seconds, suite.get_extra_flags()
    )
    samples: list[Sample] = []
    with network.create_network(suite.layout) as topology:
        configurations = [
            (implementation.name, *setup)
            for implementation in implementations
            for setup in implementation.get_runners(topology).items()
        ]
        cases: list[BenchmarkCase] = []
        for round_index in range(round_count):
            if (
                round_index == GLOO_ROUNDS_WITH_MPI
                and topology.get_host_count() == 1
                and len(implementations) > 2
            ):
                configurations = [
                    configuration for configuration in configurations if configuration[0] != GLOO
                ]
            # Rotate the order each round, so that no configuration always runs first.
            start_index = round_index % len(configurations)
            for library, setup, run_benchmark in configurations[start_index:] + configurations[:start_index]:
                print(
                    f"{suite.name}, round {round_index + 1} of {round_count}: {library} ({setup})",
                    file=sys.stderr,
                )
                rows = [
                    json.loads(line)
                    for line in run_benchmark(parameters).splitlines()
                    if line.startswith("{")
                ]
                job_samples = [
                    Sample(
                        library,
                        setup,
                        round_index,
                        **{key: value for key, value in row.items() if not key.endswith("_gbps")},
                    )
                    for row in rows
                ]
                cases = cases or [sample.get_case() for sample in job_samples]
                if not job_samples or [sample.get_case() for sample in job_samples] != cases:
                    raise BenchmarkError(
                        f"{library} ({setup}) reported {job_samples}, expected {cases or parameters}"
                    )
                for sample in job_samples:
                    validate_sample(sample, suite)
                samples += job_samples
    return samples


def validate_sample(sample: Sample, suite: Suite) -> None:
    ranks_per_host = suite.layout.ranks_per_host
    if sample.wrong or sample.world != sum(ranks_per_host):
        raise BenchmarkError(f"expected {sum(ranks_per_host)} ranks and 0 mismatched elements, got {sample}")
    # `sample.links` lists the link kinds of rank 0, which is on the first host.
    expected_links = {
        link
        for link, is_used in (("shm", ranks_per_host[0] > 1), (suite.link, len(ranks_per_host) > 1))
        if is_used
    }
    reports_links = sample.library == RINGLEADER and suite.interface in (Interface.RUST, Interface.CANDLE)
    if reports_links and set(sample.links) != expected_links:
        raise BenchmarkError(f"expected links {sorted(expected_links)}, got {sample}")
