"""The shapes of operators' results, kept from one capture to the next.

A model is captured for each kind of call, and piece by piece if it runs in pieces, and most of its operators
see the same sizes each time. A result holds wherever the same is assumed about the symbols in those sizes.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_MOST_KNOWN = 1 << 15


class Form(NamedTuple):
    """A tensor without values. Its sizes are numbers or sympy's expressions."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype


class Outcome(NamedTuple):
    results: tuple[Form | int, ...]
    """A number is the position of an input that is handed back."""
    aliases: list[int | None]
    is_list: bool


_known: dict[Hashable, Outcome] = {}


def recall(key: Hashable) -> Outcome | None:
    return _known.get(key)


def remember(key: Hashable, outcome: Outcome) -> None:
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    _known[key] = outcome


def settings() -> Hashable:
    """What decides a result's dtype or strides, besides the call."""
    return torch.get_default_dtype(), torch.backends.mkldnn.enabled, torch.backends.cuda.flash_sdp_enabled()


class Assumptions:
    """What one capture has assumed so far about its symbols."""

    def __init__(self, env: ShapeEnv, values: dict[sympy.Symbol, int]) -> None:
        """`values` has the arguments' sizes in the captured call."""
        self._env, self._values = env, values
        self._stamp: object = None
        self._facts: dict[sympy.Symbol, frozenset[Any]] = {}

    def stamp(self) -> object:
        """Changes whenever something more is assumed."""
        env = self._env
        counts = len(env.guards), env.num_deferred_runtime_asserts, len(env.replacements), len(env.divisible)
        return counts, tuple(env.var_to_range.values())

    def about(self, symbols: Iterable[sympy.Symbol]) -> Hashable | None:
        """All that bears on these symbols. None if one of them comes from a tensor's values."""
        if (stamp := self.stamp()) != self._stamp:
            self._stamp, self._facts = stamp, self._by_symbol()
        facts = frozenset(self._facts.get(symbol) for symbol in symbols)
        return None if None in facts else facts

    def _by_symbol(self) -> dict[sympy.Symbol, frozenset[Any]]:
        """Symbols that any condition relates to each other share their facts."""
        env = self._env
        conditions = [guard.expr for guard in env.guards]
        conditions += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
        facts = [(each, each.free_symbols) for each in (*conditions, *env.divisible)]
        facts += [((old, new), {old, *new.free_symbols}) for old, new in env.replacements.items()]
        facts += [
            ((symbol, self._values.get(symbol), bounds.lower, bounds.upper), {symbol})
            for symbol, bounds in env.var_to_range.items()
        ]
        groups: dict[sympy.Symbol, tuple[frozenset[sympy.Symbol], frozenset[Any]]] = {}
        for fact, symbols in facts:
            joined = {groups[symbol] for symbol in symbols if symbol in groups}
            members = frozenset(symbols).union(*(each for each, _ in joined))
            groups |= dict.fromkeys(
                members, (members, frozenset([fact]).union(*(each for _, each in joined)))
            )
        return {symbol: groups[symbol][1] for symbol in self._values}
