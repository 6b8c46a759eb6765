"""The Python state that a model can reach, so that a change to it is noticed and can be undone.

A graph freezes every value that `forward` reads, and drops every assignment that it makes. So each object on
the way is a constant, or is watched, or is listed as opaque. Code that names an opaque one is not captured.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextvars
import functools
import gc
import os
import threading
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from meshwright import torch_compat
from meshwright.capture import object_kinds
from meshwright.capture.change_detection import ABSENT, CHECKED_BYTES, Change, ChangeDetector
from meshwright.capture.fingerprint import is_installed
from meshwright.capture.object_kinds import INTERNAL, SHARD, is_ambient, is_constant, is_foundation
from meshwright.torch_compat import FakeTensor

_TORCHS = frozenset(vars(torch.nn.Module()))
"""torch's own code uses these attributes of a module, and it is not followed."""
_CONTAINERS = (dict, collections.OrderedDict, list, set)
_SCOPES_OF_WEIGHTS = (torch_compat.CHILD_TABLE, *torch_compat.WEIGHT_TABLES)


class Snapshot:
    def __init__(
        self, roots: Mapping[str, object], unwatched: Iterable[object] = (), ends_at_modules: bool = False
    ) -> None:
        """`unwatched` are the model's weights, which a graph takes as they are in each call.

        With `ends_at_modules` it is of data alone: modules are listed, and code is left out.
        """
        self._ends_at_modules, self._roots = ends_at_modules, set(roots)
        self.modules: list[torch.nn.Module] = []
        self.tensors: dict[str, torch.Tensor] = {}
        """Those that are not weights, by path."""
        self.opaque: dict[int, object] = {}
        self.probes = ChangeDetector()
        self._unwatched = {id(each): each for each in unwatched}
        self._seen: dict[int, object] = {}
        self._holders: dict[int, list[str | int]] = collections.defaultdict(list)
        """For each object, the names under which it is held, and the ids of the containers that hold it."""
        self._keys: set[tuple[int, str]] = set()
        self._of_fakes: set[int] = set()
        """The tables of their attributes, which torch writes to as well."""
        self._names: set[str] = set()
        self._namespaces: list[types.ModuleType] = []
        self._memoized: list[tuple[Any, int]] = []
        self._pending: collections.deque[tuple[Any, str, str | int]] = collections.deque()
        self._pending += [(each, name, name) for name, each in roots.items()]
        self._walk()

    def add(self, name: str, *items: object) -> None:
        self._roots.add(name)
        self._pending += [(each, name, name) for each in items]
        self._walk()

    def is_current(self) -> bool:
        return self.probes.are_current()

    def changes(self) -> Iterator[Change]:
        return (each for each in self.probes.changes() if not (_is_ours(each.old) or _is_ours(each.new)))

    def changes_by(self, names: Collection[str]) -> list[Change]:
        """Those that code which used these names can have made. The rest are another thread's."""
        return [each for each in self.changes() if self._may_come_from(each, names)]

    def clear_memoized_fakes(self) -> None:
        for function, misses in self._memoized:
            if function.cache_info().misses != misses and _holds_fakes(function, 4):
                function.cache_clear()

    def _may_come_from(self, change: Change, names: Collection[str]) -> bool:
        if change.holder in self._of_fakes:
            return change.key in names
        held = self.names_of(change.holder) | {change.key}
        return any(name in names or name in self._roots or name in _TORCHS for name in held)

    def names_of(self, item: int) -> set[str]:
        """Code has to use one of these to get at the object with this id."""
        names, visited, pending = set(), {item}, [item]
        while pending:
            for holder in self._holders.get(pending.pop(), ()):
                if isinstance(holder, str):
                    names.add(holder)
                elif holder not in visited:
                    visited.add(holder)
                    pending.append(holder)
        return names

    def follow(self, scope: dict[str, Any], chain: tuple[str, ...]) -> object:
        """Watches a global and, through modules, what `a.b.c` leads to. Returns that if it is ambient."""
        for index, name in enumerate(chain):
            value = scope.get(name, ABSENT if index else vars(builtins).get(name, ABSENT))
            is_passage = isinstance(value, types.ModuleType) and index + 1 < len(chain)
            if not (is_passage or is_constant(type(value))) and is_ambient(value):
                return value
            self._watch_key(scope, name, looks_inside=not is_passage)
            if not is_passage:
                break
            scope = vars(value)
        self._walk()
        return None

    def watch_variable(self, name: str) -> None:
        """Of the environment."""
        table, key = os.environ._data, os.environ.encodekey(name)  # type: ignore[attr-defined]
        if (id(table), name) not in self._keys:
            self._keys.add((id(table), name))
            self.probes.add_key(f"os.environ[{name!r}]", table, key)

    def note_names(self, names: Iterable[str]) -> None:
        """Of a Python module that is held like any object, only these attributes are watched."""
        new = set(names) - self._names
        self._names |= new
        for module in list(self._namespaces):
            self._watch_namespace(module, new)
        self._walk()

    def _watch_key(self, scope: dict[str, Any], name: str, looks_inside: bool = True) -> None:
        value = scope.get(name, ABSENT)
        if (id(scope), name) not in self._keys:
            self._keys.add((id(scope), name))
            self.probes.add_key(name, scope, name)
        is_data = not isinstance(value, type | types.FunctionType)
        if (looks_inside and not (is_data and is_foundation(scope.get("__name__", "")))) or isinstance(
            value, torch.Generator
        ):
            self._pending.append((value, name, name))

    def _watch_namespace(self, module: types.ModuleType, names: Collection[str]) -> None:
        is_by_any_name = (
            "getattr" in names and not is_installed(module.__name__) and module.__name__ != "__main__"
        )
        for name in [each for each in vars(module) if each[:2] != "__"] if is_by_any_name else names:
            if name in vars(module):
                self._watch_key(vars(module), name)

    def _walk(self) -> None:
        while self._pending:
            item, path, holder = self._pending.popleft()
            if is_constant(type(item)):
                continue
            self._holders[id(item)].append(holder)
            if id(item) not in self._seen:
                self._seen[id(item)] = item
                is_empty = type(item) in _CONTAINERS and not item and id(item) not in self._unwatched
                self.probes.add_empty(path, item) if is_empty else self._visit(item, path)

    def _visit(self, item: Any, path: str) -> None:
        kind, inside = type(item), partial(self._hold, id(item), path)
        if isinstance(item, torch.Tensor):
            self._visit_tensor(item, path)
        elif id(item) in self._unwatched or item is vars(builtins) or item is os.environ:
            pass
        elif self._ends_at_modules and callable(item):
            self.modules += [item] * (not isinstance(item, type))
        elif is_ambient(item):
            self.opaque[id(item)] = item
        elif isinstance(item, types.ModuleType):
            if not is_foundation(item.__name__):
                self._namespaces.append(item)
                self._watch_namespace(item, self._names)
        elif isinstance(item, type):
            self._visit_class(item)
        elif isinstance(item, types.FunctionType):
            self._visit_function(item, path)
        elif isinstance(item, types.MethodType | types.BuiltinFunctionType | types.MethodWrapperType):
            inside(item.__self__, getattr(item, "__func__", None))
        elif isinstance(item, partial):
            inside(item.func, item.args, item.keywords)
        elif isinstance(item, functools._lru_cache_wrapper):
            self._memoized.append((item, item.cache_info().misses))
        elif isinstance(item, property | staticmethod | classmethod):
            inside(item.fget if isinstance(item, property) else item.__func__)
        elif isinstance(item, types.MappingProxyType):
            inside(*gc.get_referents(item))
        elif isinstance(item, weakref.ref):
            self.probes.add_reading(path, item, item)
            inside(item())
        elif isinstance(item, contextvars.ContextVar):
            self.probes.add_reading(path, item, read := partial(item.get, ABSENT), item.set)
            inside(read())
        elif isinstance(item, threading.local):
            self.probes.add_reading(path, item, partial(getattr, item, "__dict__"))
            self._visit_attributes(item, path)
        elif isinstance(item, np.ndarray | array.array | bytearray):
            if (view := np.asarray(item)).nbytes <= CHECKED_BYTES and not view.dtype.hasobject:
                self.probes.add_array(path, item)
            else:
                self.opaque[id(item)] = item
        elif object_kinds.is_transparent(kind):
            self._visit_items(item, path)
            self._visit_attributes(item, path)
        elif hasattr(kind, "__get__") or (callable(item) and hasattr(item, "__name__")):  # compiled code
            inside(getattr(item, "__self__", None))
        else:
            self.opaque[id(item)] = item

    def _hold(self, holder: int, path: str, *items: Any) -> None:
        self._pending += [(each, path, holder) for each in items]

    def _visit_tensor(self, tensor: torch.Tensor, path: str) -> None:
        if id(tensor) not in self._unwatched:
            if SHARD in vars(tensor):  # a shard, which would pass for the whole
                self.opaque[id(tensor)] = tensor
                return
            self.tensors[path] = tensor
            self.probes.add_tensor(path, tensor)
        if isinstance(tensor, FakeTensor):
            self._of_fakes.add(id(vars(tensor)))
            self.probes.add_table(path, vars(tensor))
        else:
            self._visit_table(vars(tensor), path, None)

    def _visit_items(self, item: Any, path: str) -> None:
        if isinstance(item, dict):
            self._visit_table(item, path, id(item))
        elif isinstance(item, tuple | frozenset | list | set | collections.deque):
            members = (
                tuple(item) if isinstance(item, tuple | frozenset) else self.probes.add_items(path, item)
            )
            self._pending += [
                (each, f"{path}[{index}]", id(item))
                for index, each in enumerate(members)
                if not is_constant(type(each))
            ]

    def _visit_table(self, table: Any, path: str, holder: int | None) -> None:
        """Without a `holder`, its keys are the names of attributes."""
        for key, each in self.probes.add_table(path, table):
            if not (is_constant(type(each)) or (isinstance(key, str) and key.startswith(INTERNAL))):
                is_scope = holder is None and key in _SCOPES_OF_WEIGHTS
                own = path if is_scope else f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"
                self._pending.append((each, own, holder or key))

    def _visit_attributes(self, item: Any, path: str) -> None:
        kind: Any = type(item)
        if kind in (dict, list, tuple, set, collections.OrderedDict):
            return
        is_module = isinstance(item, torch.nn.Module)
        self.modules += [item] * is_module
        # The code of Python's own classes is not followed, so it may use any of their attributes.
        is_closed = is_foundation(kind.__module__) and not is_module and kind is not types.SimpleNamespace
        if kind.__dictoffset__ or isinstance(item, threading.local):
            table = (
                item.__dict__
                if isinstance(item, threading.local)
                else object.__getattribute__(item, "__dict__")
            )
            self._holders[id(table)].append(torch_compat.CHILD_TABLE if is_module else id(item))
            self._visit_table(table, path, id(item) if is_closed else None)
        for name in object_kinds.slots_of(kind):
            value = self.probes.add_attribute(f"{path}.{name}", item, name)
            self._pending.append((value, f"{path}.{name}", id(item) if is_closed else name))
        self._pending.append((kind, kind.__name__, kind.__name__))

    def _visit_class(self, kind: type) -> None:
        if is_foundation(kind.__module__) and not issubclass(kind, torch.nn.Module):
            return
        self._hold(id(kind), "", *(base for base in kind.__bases__ if not is_ambient(base)))
        is_users = not is_installed(kind.__module__)
        for name, each in self.probes.add_class(kind):
            is_special = name.startswith(("__", "_abc_", INTERNAL)) and name != "__call__"
            is_code = isinstance(
                each.__func__ if isinstance(each, classmethod | staticmethod) else each,
                types.FunctionType | property,
            )
            if not is_special and (is_users or not is_code):
                self._pending.append((each, f"{kind.__name__}.{name}", name))

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        """Its globals are followed when it runs."""
        if is_foundation(function.__globals__.get("__name__", "")):
            self._hold(id(function), path, getattr(function, "__wrapped__", None))
            return
        code = self.probes.add_attribute(function.__name__, function, "__code__")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():
                self._holders[id(cell)].append(name)
                self._pending.append((self.probes.add_attribute(name, cell, "cell_contents"), name, name))
        self.probes.add_attribute(function.__name__, function, "__defaults__")
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(reversed(names), reversed(function.__defaults__ or ()), strict=False))
        self._pending += [
            (each, name, name) for name, each in (defaults | (function.__kwdefaults__ or {})).items()
        ]
        self._visit_table(vars(function), function.__name__, None)


def _is_ours(value: Any) -> bool:
    """Whether it stands in for a library's function during a capture."""
    home = value.__globals__.get("__name__", "") if isinstance(value, types.FunctionType) else ""
    return bool(
        home.startswith(("meshwright.capture.", "meshwright.hf.")) and not home.endswith("annotations")
    )


def _holds_fakes(item: object, depth: int) -> bool:
    if isinstance(item, torch.Tensor | torch.SymInt):
        return isinstance(item, FakeTensor | torch.SymInt)
    is_searched = depth and not isinstance(item, type | types.ModuleType | types.FunctionType)
    return bool(is_searched) and any(_holds_fakes(each, depth - 1) for each in gc.get_referents(item))
