"""Matches a pattern against the operators that made a value.

A pattern is a tuple of an operator's name and a pattern for each of its arguments, or a name to bind, or a
constant. `("mul.Tensor", "x", ("tanh.default", "x"))` matches `x * tanh(x)` and `tanh(x) * x`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from meshwright.sharding.op import Op, Value

_COMMUTES = ("aten.add.Tensor", "aten.mul.Tensor")

Match: TypeAlias = tuple[dict[str, Any], list[Op]]
"""What the names of a pattern stand for, and the operators that it covers."""


@dataclass(frozen=True)
class Matcher:
    maker: Callable[[Value], Op | None]
    """The operator that made a value, if a pattern may cover it."""
    before_upcast: Callable[[Value], tuple[Value, list[Op]]] = lambda value: (value, [])
    """What a name that begins with `^` is bound to, and the casts in between."""

    def matches(self, arg: Any, pattern: Any, known: dict[str, Any] | None = None) -> Iterator[Match]:
        """Every way in which `arg` fits, given the names that are `known` already."""
        known = known or {}
        if isinstance(pattern, str):
            is_narrowed = pattern[0] == "^" and isinstance(arg, Value)
            arg, ops = self.before_upcast(arg) if is_narrowed else (arg, [])
            if known.get(name := pattern.lstrip("^"), arg) == arg:
                yield known | {name: arg}, ops
        elif not isinstance(pattern, tuple):
            if arg == pattern:
                yield known, []
        elif isinstance(arg, Value) and (op := self.maker(arg)):
            yield from self.matches_of(op, pattern, known)

    def matches_of(self, op: Op, pattern: tuple[Any, ...], known: dict[str, Any]) -> Iterator[Match]:
        name, *inner_patterns = pattern
        args = list(op.args.values())
        if (op.target, len(args)) != (f"aten.{name}", len(inner_patterns)):
            return
        for order in (args, args[::-1]) if op.target in _COMMUTES else (args,):
            found: list[Match] = [(known, [op])]
            for each, inner in zip(order, inner_patterns, strict=True):
                found = [
                    (more, [*ops, *others])
                    for names, ops in found
                    for more, others in self.matches(each, inner, names)
                ]
            yield from found
