"""The programs of a split model or of one of its parts, and when it has to run as written instead."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable
from typing import Any

from meshwright.capture.read_tracer import Reads
from meshwright.errors import CaptureError
from meshwright.runtime.guards.module_state import ModuleGuard
from meshwright.runtime.variant import Variant

_MOST_KINDS, _MOST_VARIANTS_OF_A_KIND = 256, 32
_WARN_AT = 6
"""This many captures for other plain values are worth a warning."""
_MOST_VALUES, _MOST_CHANGES_IN_A_ROW = 16, 8
_MOST_IN_PIECES = 2
"""Instead of both, inside a module that runs as written: there are many pieces, and little to lose."""


class RunsAsWritten(CaptureError):
    """This call has no program."""


class VariantCache:
    """Every rank makes the same calls on this, so that all come to the same decisions."""

    def __init__(self, guard: ModuleGuard, reads: Reads, title: str, said: set[str]) -> None:
        """`said` has the warnings that the model has given."""
        self.guard, self._reads, self._title, self._said = guard, reads, title, said
        self.is_stale = False
        """It has changed since its watch was renewed."""
        self._variants: dict[Hashable, list[Variant]] = {}
        self._refusals: dict[Hashable, str] = {}
        self._forms = Counter[Hashable]()
        self._captures_lost = self._in_a_row = self._calls_as_written = 0

    def variants(self, kind: Hashable) -> list[Variant]:
        return self._variants.get(kind, [])

    def note_call(self, has_changed: bool) -> None:
        self._in_a_row = self._in_a_row + 1 if has_changed else 0
        if has_changed:
            self._captures_lost += bool(self._variants)
            self._variants.clear()
            self._forms.clear()
            self.is_stale = True

    def require_capture(self, kind: Any, is_piece: bool) -> None:
        """Raises `RunsAsWritten` where another capture would fail again, or would not pay.

        A module that has changed gets another chance, ever more seldom.
        """
        is_restless = self._in_a_row >= (_MOST_IN_PIECES if is_piece else _MOST_CHANGES_IN_A_ROW)
        reason = self._refusals.get(kind, "")
        if is_restless and not reason:
            reason = f"`{self.guard.change or 'a setting'}` changes before every call."
        if self._forms[_without_values(kind[0]), *kind[1:]] >= (
            _MOST_IN_PIECES if is_piece else _MOST_VALUES
        ):
            reason = reason or "a plain value among its arguments keeps changing."
        self._calls_as_written += bool(reason)
        if self.is_stale and (not reason or self._calls_as_written.bit_count() == 1):
            self._reads.forget()
            self.guard.renew()
            self._refusals.clear()
            self.is_stale, reason = False, reason if is_restless else ""
        if reason:
            raise RunsAsWritten(reason)

    def add(self, kind: Any, variant: Variant) -> None:
        self._count(kind)
        self._variants[kind] = [variant, *self.variants(kind)[: _MOST_VARIANTS_OF_A_KIND - 1]]
        if len(self._variants) > _MOST_KINDS:
            del self._variants[next(iter(self._variants))]
        if self._captures_lost >= _WARN_AT:
            self._warn(
                f"`{self.guard.change or 'A setting'}` keeps changing, and {self._title} is captured "
                "again each time. Keep the value in a buffer and write to that, or pass it as a tensor."
            )

    def refuse(self, kind: Hashable, reason: str, is_passing: bool = False) -> None:
        """If it `is_passing`, the very next change is worth another capture."""
        self._refusals[kind] = reason
        self._calls_as_written *= not is_passing
        if len(self._refusals) > _MOST_KINDS:
            del self._refusals[next(iter(self._refusals))]
        self._count(kind, warns=False)

    def _count(self, kind: Any, warns: bool = True) -> None:
        form = (_without_values(kind[0]), *kind[1:])
        self._forms[form] += kind not in self._variants
        if len(self._forms) > _MOST_KINDS:
            del self._forms[next(iter(self._forms))]
        if warns and self._forms[form] >= _WARN_AT:
            self._warn(
                f"A Python number or another plain value among the arguments keeps changing, and "
                f"{self._title} is captured again for each. After {_MOST_VALUES} it runs in pieces. Pass the "
                "value as a tensor."
            )

    def _warn(self, message: str) -> None:
        if not self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=1)


def _without_values(tree: Any) -> Hashable:
    """The same for calls that differ only in numbers, text and functions."""
    if not isinstance(tree, tuple):
        return tree  # type: ignore[no-any-return]
    is_value = tree[:1] in (("float",), ("opaque",)) or (
        tree[:1] == ("plain",) and type(tree[-1]) in (int, str) and len(tree) == 2
    )
    return "value" if is_value else tuple(map(_without_values, tree))
