"""Computes times and speed ratios from samples, and evaluates targets. Above 1, Ringleader is faster."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from .rounds import BenchmarkCase, Sample
from .suites import BEST_PEER, F32_BASELINE, RINGLEADER, Aggregation, Suite, Target

Configuration = tuple[str, str]
"""A (library name, configuration name) pair."""


class Timings:
    """Each configuration's minimum time. Medians would mix rounds with and without a shared CPU cache."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        times: dict[BenchmarkCase, dict[Configuration, list[float]]] = {}
        for sample in samples:
            times.setdefault(sample.get_case(), {}).setdefault((sample.library, sample.setup), []).append(
                sample.time_us
            )
        self.time_us = {
            case: {configuration: min(durations) for configuration, durations in row.items()}
            for case, row in times.items()
        }
        self.configurations = list(dict.fromkeys((sample.library, sample.setup) for sample in samples))
        self.peers = list(
            dict.fromkeys(library for library, _ in self.configurations if library != RINGLEADER)
        )

    def group_by_series(self) -> dict[str, list[BenchmarkCase]]:
        """Groups the cases that differ only in size, keyed by a name such as `f32 all_reduce`."""
        series: dict[str, list[BenchmarkCase]] = {}
        for case in self.time_us:
            series.setdefault(f"{case.dtype} {case.op}" if case.bytes else case.op, []).append(case)
        return series

    def get_min_time(
        self, case: BenchmarkCase, libraries: Sequence[str], is_default_setup: bool = False
    ) -> float:
        return min(
            time
            for (library, setup), time in self.time_us[case].items()
            if library in libraries and (setup == "stock" or not is_default_setup)
        )

    def compute_speedup(self, case: BenchmarkCase, baseline: str, is_default_setup: bool = False) -> float:
        if baseline == F32_BASELINE:
            baseline_time = self.get_min_time(case._replace(dtype="f32"), [RINGLEADER])
        else:
            baseline_time = self.get_min_time(
                case, self.peers if baseline == BEST_PEER else [baseline], is_default_setup
            )
        return baseline_time / self.get_min_time(case, [RINGLEADER])


@dataclass(frozen=True)
class TargetResult:
    series: str
    target: Target
    ratio: float | None
    """None if a peer library that the target requires did not run."""
    default_setup_ratio: float | None

    def get_status_label(self) -> str:
        if self.ratio is None:
            return "not measured"
        return "holds" if self.ratio >= self.target.ratio else "**missed**"


def evaluate_targets(suite: Suite, timings: Timings) -> Iterator[TargetResult]:
    for name, series in timings.group_by_series().items():
        for target in suite.targets:
            cases = [case for case in series if target.sizes[0] <= case.bytes <= target.sizes[1]]
            if not cases or (target.baseline == F32_BASELINE and cases[0].dtype == "f32"):
                continue
            required_peers = {BEST_PEER: suite.peers, F32_BASELINE: ()}.get(
                target.baseline, (target.baseline,)
            )
            if not set(required_peers) <= set(timings.peers):
                yield TargetResult(name, target, None, None)
                continue
            tuned_ratio, default_setup_ratio = (
                aggregate_ratios(
                    [timings.compute_speedup(case, target.baseline, is_default_setup) for case in cases],
                    target.aggregation,
                )
                for is_default_setup in (False, True)
            )
            yield TargetResult(name, target, tuned_ratio, default_setup_ratio)


def aggregate_ratios(ratios: Sequence[float], aggregation: Aggregation) -> float:
    return geometric_mean(ratios) if aggregation is Aggregation.MEAN else min(ratios)
