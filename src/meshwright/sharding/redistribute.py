"""The chain of collectives from one layout to another."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, TypeAlias

from meshwright.sharding.layout import PARTIAL, REPLICATED, Layout, Placement, Split, splits

Kind: TypeAlias = Literal[
    "all-reduce", "reduce-scatter", "all-gather", "all-to-all", "broadcast", "take", "owe", "keep"
]
"""The last three are local: each rank takes its part, all but the first hold zeros, or only one keeps it."""


class Step(NamedTuple):
    kind: Kind
    axis: int
    before: Layout
    after: Layout

    @property
    def communicates(self) -> bool:
        return self.kind not in ("take", "owe", "keep")


@functools.lru_cache(maxsize=1 << 16)
def route(source: Layout, target: Layout) -> tuple[Step, ...]:
    """Whatever makes the tensor smaller comes first, and gathers come last, innermost axis first."""
    layout, steps = list(source), []
    pending = _axes_to_change(source, target)

    def move(kind: Kind, axis: int, placement: Placement) -> None:
        before, layout[axis] = tuple(layout), placement
        steps.append(Step(kind, axis, before, tuple(layout)))
        if placement == target[axis]:
            pending.remove(axis)

    def can_split(axis: int) -> bool:
        """No axis is still to leave the dim, and none that lies outside this one is still to come."""
        want = target[axis]
        return isinstance(want, Split) and not any(
            _dim(layout[other]) == want.dim or (other < axis and _dim(target[other]) == want.dim)
            for other in pending
        )

    for axis in list(pending):
        if layout[axis] == REPLICATED and can_split(axis):
            move("take", axis, target[axis])
        elif layout[axis] == REPLICATED and isinstance(target[axis], int):
            move("keep", axis, target[axis])
    # Either of these may clear a dim for the other.
    for _ in layout:
        for axis in list(pending):
            if layout[axis] == PARTIAL and can_split(axis):
                move("reduce-scatter", axis, target[axis])
        for axis in pending[::-1]:
            is_innermost = isinstance(layout[axis], Split) and layout[axis] not in layout[axis + 1 :]
            if is_innermost and can_split(axis):
                move("all-to-all", axis, target[axis])
    for axis in list(pending):
        if layout[axis] == PARTIAL:
            move("all-reduce", axis, REPLICATED)
    for axis in pending[::-1]:
        if isinstance(layout[axis], Split):
            move(
                *(("all-to-all", axis, target[axis]) if can_split(axis) else ("all-gather", axis, REPLICATED))
            )
    for axis in list(pending):
        if isinstance(layout[axis], int):
            move("broadcast", axis, REPLICATED)
    for axis in list(pending):
        want = target[axis]
        move("take" if isinstance(want, Split) else "owe" if want == PARTIAL else "keep", axis, want)
    return tuple(steps)


def _dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Split) else None


def _axes_to_change(source: Layout, target: Layout) -> list[int]:
    """An axis that is nested inside a changing one must be undone and redone too."""
    changing = {axis for axis in range(len(source)) if source[axis] != target[axis]}
    for axis, split in splits(source):
        if any(
            outer < axis and split.dim in (_dim(source[outer]), _dim(target[outer])) for outer in changing
        ):
            changing.add(axis)
    return sorted(changing)


class ReshardCache:
    """The layouts in which each value is at hand, so that no collective is run twice."""

    def __init__(self, written: Collection[str]) -> None:
        self._written = written
        self._copies: dict[str, list[Layout]] = defaultdict(list)

    def layouts(self, name: str, own: Mapping[str, Layout]) -> list[Layout]:
        return [own[name], *self._copies[name]]

    def steps(self, name: str, own: Mapping[str, Layout], target: Layout) -> tuple[Step, ...]:
        """What is still to do for `target`. `own` has the layout in which each value came into being."""
        routes = (
            route(held, target)
            for held in self.layouts(name, own)
            if PARTIAL not in held or held == own[name]
        )
        return min(routes, key=lambda steps: (sum(step.communicates for step in steps), len(steps)))

    def obtain(self, name: str, own: Mapping[str, Layout], target: Layout) -> tuple[Step, ...]:
        steps = self.steps(name, own, target)
        if name not in self._written:  # a copy would go stale
            self._copies[name] += [step.after for step in steps]
        return steps
