"""Says once what repeats: the blocks of a model, and ranks that hold the same."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from meshwright.planning.summary import Collective, Replicated, Summary, Weight
from meshwright.support.units import format_bytes

_Item = TypeVar("_Item")
_Path = tuple[str | tuple[int, ...], ...]
"""A dotted name. A part that is a number stands for all the blocks that were folded there."""
_LISTED_SPANS = 4


@dataclass(frozen=True)
class Folded(Generic[_Item]):
    name: str
    """Such as `layers.{0..31}.mlp`."""
    item: _Item
    count: int


@dataclass(frozen=True)
class RankMemory:
    """What each of several ranks holds. They differ by less than is printed; the sizes are the fullest's."""

    ranks: tuple[int, ...]
    parts: dict[str, int]
    peak_bytes: int
    limit_bytes: int | None

    @property
    def name(self) -> str:
        if len(self.ranks) == 1:
            return f"rank {self.ranks[0]}"
        listed = spans(self.ranks)
        return f"ranks {listed}" if len(listed) < 20 else f"rank {self.ranks[0]} +{len(self.ranks) - 1} more"

    @property
    def fullness(self) -> float:
        return self.peak_bytes / (self.limit_bytes or 1)


def weights(summary: Summary) -> list[Folded[Weight]]:
    """In the model's order."""
    return _fold(summary.weights, lambda each: each.name, lambda each: replace(each, name=""))


def collectives(summary: Summary) -> list[Folded[Collective]]:
    """The costliest first."""
    folded = _fold(summary.collectives, lambda each: each.module, lambda each: replace(each, module=""))
    return sorted(folded, key=lambda each: -each.count * each.item.seconds)


def replicated(summary: Summary) -> list[Folded[Replicated]]:
    """The costliest first."""
    folded = _fold(summary.replicated, lambda each: each.module, lambda each: replace(each, module=""))
    return sorted(folded, key=lambda each: -each.count * each.item.seconds)


def memory(summary: Summary) -> list[RankMemory]:
    """The fullest first. Parts that no rank has are left out."""
    alike: dict[Hashable, list[RankMemory]] = {}
    held = {part: sizes for part, sizes in summary.memory.items() if any(sizes)}
    for index, rank in enumerate(sorted(summary.mesh.ranks)):
        parts = {part: sizes[index] for part, sizes in held.items()}
        limit = summary.limit_bytes[index] if summary.limit_bytes else None
        own = RankMemory((rank,), parts, summary.peak_bytes[index], limit)
        alike.setdefault((limit, *map(format_bytes, parts.values())), []).append(own)
    groups = [
        replace(max(group, key=lambda each: each.peak_bytes), ranks=tuple(each.ranks[0] for each in group))
        for group in alike.values()
    ]
    return sorted(groups, key=lambda group: -group.fullness)


def spans(numbers: Iterable[int]) -> str:
    """
    >>> spans([0, 1, 2, 3, 7]), spans(range(0, 64, 8))
    ('0..3,7', '0,8,..,56')
    """
    ordered = sorted(numbers)
    step = ordered[1] - ordered[0] if len(ordered) > _LISTED_SPANS else 1
    if step > 1 and ordered == list(range(ordered[0], ordered[-1] + 1, step)):
        return f"{ordered[0]},{ordered[1]},..,{ordered[-1]}"
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


def _fold(
    items: Sequence[_Item], name_of: Callable[[_Item], str], rest_of: Callable[[_Item], Hashable]
) -> list[Folded[_Item]]:
    """Joins names that differ in one number, outermost first, so that a pattern covers no absent name."""
    groups: dict[tuple[_Path, Hashable], list[_Item]] = {}
    for item in items:
        groups.setdefault((_path(name_of(item)), rest_of(item)), []).append(item)
    for position in range(max((len(path) for path, _ in groups), default=0)):
        joined: dict[Hashable, tuple[_Path, Hashable, list[_Item]]] = {}
        for (path, rest), members in groups.items():
            numbers = path[position] if position < len(path) else ""
            if isinstance(numbers, str):
                joined[path, rest] = (path, rest, members)
                continue
            before, after = path[:position], path[position + 1 :]
            key = (before, after, rest)
            if key in joined:
                earlier, _, others = joined[key]
                path, members = (*before, (*map(int, earlier[position]), *numbers), *after), others + members
            joined[key] = (path, rest, members)
        groups = {(path, rest): members for path, rest, members in joined.values()}
    return [Folded(_pattern(path), members[0], len(members)) for (path, _), members in groups.items()]


def _path(name: str) -> _Path:
    return tuple((int(part),) if _is_index(part) else part for part in name.split("."))


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 10 and str(int(part)) == part


def _pattern(path: _Path) -> str:
    return ".".join(
        part if isinstance(part, str) else str(part[0]) if len(part) == 1 else f"{{{spans(part)}}}"
        for part in path
    )
