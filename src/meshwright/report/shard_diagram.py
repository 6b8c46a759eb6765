"""A picture of how a weight is cut: a rectangle with one piece for each shard."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from meshwright.planning.summary import SplitDim, Weight
from meshwright.report.markup import Markup, tag
from meshwright.sharding.mesh import Mesh

COLOURS = 8
_WIDTH, _HEIGHT, _LEAST_SIDE = 208, 136, 28
_MOST_RUNS = 64
"""Finer stripes would blur, so a dim with more runs than this is drawn from its start only."""


@dataclass(frozen=True)
class _Band:
    """What one position along some axes holds of one dim, in fractions of the side."""

    at: dict[str, int]
    runs: list[tuple[float, float]]


def picture(weight: Weight, mesh: Mesh) -> Markup:
    rows, columns = _drawn_dims(weight)
    height, width = _sides(weight, rows, columns)
    splits = {split.dim: split for split in weight.splits}
    pieces = [
        _piece(row, column, height, width, mesh)
        for row in _bands(splits.get(rows), weight, mesh)
        for column in _bands(splits.get(columns), weight, mesh)
        if row.runs and column.runs
    ]
    box = f"{(width - _WIDTH) / 2 - 2:g} {(height - _HEIGHT) / 2 - 2:g} {_WIDTH + 4} {_HEIGHT + 4}"
    # The first rank's piece has an outline, so it goes on top.
    return tag("svg", reversed(pieces), viewBox=box, role="img", aria_label="; ".join(caption(weight)))


def caption(weight: Weight) -> list[str]:
    lines = []
    for split in sorted(weight.splits, key=lambda split: split.dim):
        held = [sum(length for _, length in runs) for runs in split.runs]
        sizes = f"{held[0]} each" if min(held) == max(held) else f"{min(held)} to {max(held)} each"
        if min(held) != max(held) and len(held) <= 4:
            sizes = " + ".join(map(str, held))
        line = f"dim {split.dim} over {'+'.join(split.axes)}: {sizes} ({split.units})"
        if split.dim not in _drawn_dims(weight):
            line += "; not drawn"
        elif (end := _drawn_length(split, weight)) < weight.shape[split.dim]:
            line += f"; the first {end} are drawn"
        lines.append(line)
    return lines or ["whole on every rank"]


def _drawn_dims(weight: Weight) -> tuple[int, int]:
    """Of the rows and the columns; split dims come first. -1 stands for none."""
    dims = list(dict.fromkeys([*(split.dim for split in weight.splits), *range(len(weight.shape))]))
    rows, columns = sorted([*dims, -1, -1][:2])
    return rows, columns


def _sides(weight: Weight, rows: int, columns: int) -> tuple[int, int]:
    """Roots keep a long matrix long without making it a line."""
    if rows < 0:
        return _LEAST_SIDE, _WIDTH if weight.shape else _LEAST_SIDE
    height, width = (max(weight.shape[dim], 1) ** (1 / 3) for dim in (rows, columns))
    scale = min(_HEIGHT / height, _WIDTH / width)
    return max(round(height * scale), _LEAST_SIDE), max(round(width * scale), _LEAST_SIDE)


def _drawn_length(split: SplitDim, weight: Weight) -> int:
    most = max(_MOST_RUNS, len(split.runs))
    ends = sorted(start + length for runs in split.runs for start, length in runs if length)
    return ends[most - 1] if len(ends) > most else weight.shape[split.dim]


def _bands(split: SplitDim | None, weight: Weight, mesh: Mesh) -> list[_Band]:
    if split is None:
        return [_Band({}, [(0, 1)])]
    end = _drawn_length(split, weight)
    positions = itertools.product(*(range(mesh.shape[mesh.names.index(axis)]) for axis in split.axes))
    return [
        _Band(
            dict(zip(split.axes, position, strict=True)),
            [(start / end, length / end) for start, length in runs if length and start < end],
        )
        for position, runs in zip(positions, split.runs, strict=True)
    ]


def _piece(row: _Band, column: _Band, height: int, width: int, mesh: Mesh) -> Markup:
    at = {axis: index for axis in mesh.names if (index := (row.at | column.at).get(axis)) is not None}
    path = "".join(
        f"M{x * width:.2f} {y * height:.2f}h{across * width:.2f}v{down * height:.2f}h{-across * width:.2f}z"
        for y, down in row.runs
        for x, across in column.runs
    )
    if not at:
        return tag("path", tag("title", "every rank"), d=path, class_="whole")
    *outer, innermost = at.values()
    classes = [f"c{innermost % COLOURS}", *["odd"] * (sum(outer) % 2), *["first"] * (not any(at.values()))]
    holders = mesh.size // math.prod(mesh.shape[mesh.names.index(axis)] for axis in at)
    title = ",".join(f"{axis}={index}" for axis, index in at.items()) + f", on {holders} of the ranks"
    return tag("path", tag("title", title), d=path, class_=" ".join(classes))
