"""Notices the changes to a split module, and to all that it reads, which its programs would miss."""

from __future__ import annotations

import enum
import zlib
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.change_detection import Change
from meshwright.capture.own_forward import own_forward
from meshwright.capture.read_tracer import Reads
from meshwright.capture.snapshot import Snapshot
from meshwright.weights.names import named_weights

_MOST_POSITIONS = 8
"""Of all switches together. Beyond these, a change is one like any other."""


class ModuleGuard:
    def __init__(self, root: torch.nn.Module, path: str, reads: Reads, unread: tuple[str, ...]) -> None:
        """Of the submodule at `path`. `unread` are attributes of the root that `forward` does not read."""
        self._root, self._module, self._reads, self._unread = root, root.get_submodule(path), reads, unread
        self._name = ".".join(filter(None, ("self", path)))
        self.change = ""
        """The path of what `is_changed` has found."""
        self._switches: dict[tuple[int, object], tuple[dict[Any, Any], object]] = {}
        self._seen_positions: set[int] = set()
        self.renew()

    def renew(self) -> None:
        weights = {id(each): each for each in named_weights(self._root).values()}
        unwatched = (*weights.values(), *(getattr(self._root, name, None) for name in self._unread))
        roots = {
            self._name: self._module,
            "forward": own_forward(self._module),
        } | torch_compat.global_hook_tables()
        self._snapshot = Snapshot(roots, unwatched)
        self._parts = list(self._module.modules())
        self.add_reads()

    def is_of(self, module: torch.nn.Module) -> bool:
        return module is self._module

    def add_reads(self) -> None:
        """After a capture. Other modules that it has read count as changed when their mode is."""
        self._reads.add_to(self._snapshot)
        self._tables = {id(vars(part)): vars(part) for part in self._parts}
        self._switches = {key: each for key, each in self._switches.items() if key[0] in self._tables}
        self._weights = list(named_weights(self._module).values())
        own = set(map(id, self._weights))
        reached = (
            table.values() for part in self._snapshot.modules for table in torch_compat.weight_tables(part)
        )
        self._others = [
            each for values in reached for each in values if each is not None and id(each) not in own
        ]
        self._facts = self._read_facts()
        self._read_mode()

    def is_changed(self) -> bool:
        """A change of mode does not count: it is part of a call's kind, so both modes' programs stay.

        Nor, from the second time on, does that of a switch.
        """
        self._read_mode()
        if self._facts != self._read_facts():
            self.change = "a weight's dtype"
            return True
        if self._snapshot.is_current():
            return False
        others = [each for each in self._snapshot.changes() if not self._is_switch(each)]
        if others or (self._switches and len(self._seen_positions | {self.switches}) > _MOST_POSITIONS):
            self.change = others[0].path if others else self.change
            self._note_switches(others)
            return True
        self._seen_positions.add(self.switches)
        self.renew()
        return False

    @property
    def switches(self) -> int:
        """A digest of the flags and names that have been seen to change, such as the active adapter."""
        positions = [table.get(key, ...) for table, key in self._switches.values()]
        return zlib.crc32(repr(positions).encode()) if positions else 0

    def _is_switch(self, change: Change) -> bool:
        is_known = (change.holder, change.key) in self._switches and _is_position(change.new)
        return is_known or (change.key == "training" and change.holder in self._tables)

    def _note_switches(self, changes: list[Change]) -> None:
        for each in changes:
            if each.holder in self._tables and _is_position(each.old) and _is_position(each.new):
                self._switches[each.holder, each.key] = self._tables[each.holder], each.key
        self._switches = {
            k: (t, key) for k, (t, key) in self._switches.items() if _is_position(t.get(key, ...))
        }

    def _read_facts(self) -> list[object]:
        with torch_compat.without_subclass_overrides():
            return [each.dtype for each in self._weights] + [(e.dtype, e.requires_grad) for e in self._others]

    def _read_mode(self) -> None:
        with torch_compat.without_subclass_overrides():
            flags = [bool(part.training) for part in self._parts] + [e.requires_grad for e in self._weights]
        self.mode = zlib.crc32(bytes(flags))


def _is_position(value: object) -> bool:
    is_names = type(value) is list and all(type(each) is str for each in value)
    return is_names or value is None or isinstance(value, bool | str | enum.Enum)
