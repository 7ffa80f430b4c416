"""Plots the speed ratios in a Markdown page written by `bench/run --write`. Usage: plot.py PAGE IMAGE."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.colors import LogNorm

UNIT_BYTES = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}
ROW_PATTERN = re.compile(r"\| ([\d,]+) (B|KiB|MiB) \|.*\| \**([\d,.]+)×\** \| \S+ \|")


def parse_ratios(page: str) -> Iterator[tuple[str, int, float]]:
    """Yields (series name, size in bytes, speed ratio against the fastest peer) for each table row."""
    title = series = ""
    for line in page.splitlines():
        if line.startswith("### "):
            title = line.removeprefix("### ")
        elif line.endswith(", in µs:"):
            series = line.removesuffix(", in µs:")
        elif row := ROW_PATTERN.fullmatch(line.replace(",", "")):
            name = title if series == "f32 all_reduce" else f"{title}: {series}"
            yield name, max(int(row[1]) * UNIT_BYTES[row[2]], 8), float(row[3])


def main() -> None:
    page, image_path = map(Path, sys.argv[1:])
    names, sizes, ratios = zip(*parse_ratios(page.read_text()))
    figure, axes = plt.subplots(figsize=(11, 1.2 + 0.24 * len(set(names))), layout="constrained")
    points = axes.scatter(ratios, names, c=sizes, norm=LogNorm(), s=28, zorder=2)
    min_ratio = min(*ratios, 1) / 1.3
    axes.axvspan(min_ratio, 1, color="mistyrose")
    axes.axvline(2, color="grey", linestyle="--")
    axes.set(xscale="log", xlim=(min_ratio, None), ylim=(len(set(names)), -1))
    axes.set_xlabel("Times as fast as the best peer. Losses are on red; the dashed line is 2×.")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.grid(axis="y", alpha=0.3)
    figure.colorbar(points, label="Bytes", aspect=50)
    figure.savefig(image_path, dpi=90)


if __name__ == "__main__":
    main()
