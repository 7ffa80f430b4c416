"""Renders a suite's results as Markdown, and writes them to docs/performance.md."""

import math
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .commands import run_command
from .install import BUILD_DIRECTORY, ROOT, prepare_venv
from .network import CORES
from .ratios import TargetResult, Timings, aggregate_ratios, evaluate_targets
from .rounds import BenchmarkCase
from .suites import BEST_PEER, KIB, MIB, RINGLEADER, Aggregation, Suite

PERFORMANCE_PAGE = ROOT / "docs/performance.md"


def describe_hardware() -> str:
    cpu_info = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    processor = cpu_info.get("model name", platform.machine())
    if "cpu family" in cpu_info:
        processor += f" (family {cpu_info['cpu family']}, model {cpu_info['model']})"
    virtualization = " in a virtual machine" if "hypervisor" in cpu_info.get("flags", "") else ""
    kernel = ".".join(platform.release().split(".")[:2])
    return f"{len(CORES)} cores of {processor}{virtualization}, Linux {kernel}"


def render_section(suite: Suite, timings: Timings, environment_summary: str) -> str:
    parts = [f"### {suite.title}", environment_summary]
    for name, cases in timings.group_by_series().items():
        parts += [f"{name}, in µs:", render_timing_table(timings, cases)]
    if rows := [format_target_row(target_result) for target_result in evaluate_targets(suite, timings)]:
        parts.append(render_table(["Target", "Measured", "Verdict", "Against stock"], rows))
    return "\n\n".join(parts)


def render_timing_table(timings: Timings, cases: Sequence[BenchmarkCase]) -> str:
    """Shows each peer library's fastest configuration, labelled with its name unless it is `stock`."""

    def format_peer_time(case: BenchmarkCase, peer: str) -> str:
        configurations = timings.time_us[case].items()
        time, setup = min((time, setup) for (library, setup), time in configurations if library == peer)
        return (
            format_number(time)
            if setup == "stock"
            else f"{format_number(time)} ({setup.removeprefix('stock, ')})"
        )

    ratios = [
        [timings.compute_speedup(case, BEST_PEER, is_default_setup) for is_default_setup in (False, True)]
        for case in cases
    ]
    rows = [
        [
            format_size(case.bytes),
            format_number(timings.get_min_time(case, [RINGLEADER])),
            *(format_peer_time(case, peer) for peer in timings.peers),
            *map(format_speedup, row),
        ]
        for case, row in zip(cases, ratios)
    ]
    if len(cases) > 1:
        means = [format_speedup(aggregate_ratios(column, Aggregation.MEAN)) for column in zip(*ratios)]
        rows.append(["Geometric mean", *[""] * (1 + len(timings.peers)), *means])
    return render_table(["Size", RINGLEADER, *timings.peers, "Against the best", "Against stock"], rows)


def format_target_row(target_result: TargetResult) -> list[str]:
    target = target_result.target
    min_size, max_size = target.sizes
    if min_size == max_size:
        scope = f"at {format_size(min_size)}"
    else:
        scope = f"by {target.aggregation.value}"
        scope += (
            f" from {format_size(min_size)} to {format_size(int(max_size))}" if max_size < math.inf else ""
        )
    tuned_ratio, default_setup_ratio = (
        "" if ratio is None else format_speedup(ratio)
        for ratio in (target_result.ratio, target_result.default_setup_ratio)
    )
    return [
        f"{target_result.series}: {target.ratio:g}× {target.baseline} {scope}",
        tuned_ratio,
        target_result.get_status_label(),
        default_setup_ratio,
    ]


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    separator_row = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator_row, *rows))


def format_size(byte_count: int) -> str:
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if byte_count and byte_count % unit == 0:
            return f"{byte_count // unit:,} {name}"
    return f"{byte_count:,} B"


def format_number(value: float) -> str:
    """Formats `value` with three significant digits, or with all integer digits if it has more."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_speedup(ratio: float) -> str:
    return f"{format_number(ratio)}×" if ratio >= 1 else f"**{format_number(ratio)}×**"


def write_section(suite: Suite, text: str) -> None:
    """Replaces the page content between the suite's markers with `text`, or appends it if there are none."""
    begin, end = f"<!-- begin {suite.name} -->", f"<!-- end {suite.name} -->"
    before, _, remainder = PERFORMANCE_PAGE.read_text().partition(begin)
    after = remainder.partition(end)[2] or "\n"
    PERFORMANCE_PAGE.write_text(f"{before.rstrip()}\n\n{begin}\n{text}\n{end}{after}")


def draw_plot() -> None:
    run_command(
        prepare_venv(BUILD_DIRECTORY / "plot", "matplotlib"),
        ROOT / "bench/plot.py",
        PERFORMANCE_PAGE,
        PERFORMANCE_PAGE.with_suffix(".png"),
    )
