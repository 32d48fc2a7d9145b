"""Draws the rows of `sluice bench step --timeline`. It needs matplotlib."""

import argparse
import json
from itertools import groupby
from pathlib import Path
from typing import Any

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Row = dict[str, Any]

PHASES = [
    ("start", "released", "lightgrey", "waits for the kernel before"),
    ("released", "first_end", "C0", "all blocks run"),
    ("first_end", "end", "C1", "some have ended"),
]


def draw(axes: Axes, title: str, stages: list[Row]) -> None:
    places = range(len(stages))
    for begin, end, color, label in PHASES:
        lefts = [stage[begin] for stage in stages]
        widths = [max(stage[end] - stage[begin], 0) for stage in stages]
        axes.barh(places, widths, left=lefts, color=color, label=label)
    axes.set_yticks(places, [f"{stage['kernel']}, {stage['us']:.1f}" for stage in stages])
    axes.invert_yaxis()
    axes.set_title(title)
    axes.set_xlabel("µs")


def draw_all(rows: list[Row]) -> Figure:
    stages = [row for row in rows if row["suite"] == "timeline"]
    if not stages:
        raise ValueError("no row has that suite")
    titled = groupby(stages, lambda row: f"{row['case']}, {row['format']}, batch {row['m']}")
    cases = {title: list(own) for title, own in titled}
    figure, grid = pyplot.subplots(
        len(cases), squeeze=False, figsize=(10, 5 * len(cases)), layout="constrained"
    )
    for axes, (title, own) in zip(grid.flat, cases.items(), strict=True):
        draw(axes, title, own)
    grid.flat[0].legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or a .png to write")
    arguments = parser.parse_args()
    try:
        figure = draw_all(json.loads(arguments.results.read_bytes())["rows"])
    except (KeyError, TypeError, ValueError) as error:
        parser.error(f"{arguments.results}: expected the rows of a timeline, got {error!r}")
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
