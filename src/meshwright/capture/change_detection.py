"""Remembers what containers, attributes and arrays held, to tell quickly whether they still do."""

from __future__ import annotations

import collections
import itertools
import operator
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from meshwright import torch_compat
from meshwright.capture.graph import bytes_of
from meshwright.capture.object_kinds import INTERNAL, IS_INTERNAL

ABSENT: Any = type("Absent", (), {IS_INTERNAL: True})()
CHECKED_BYTES = 1 << 16
"""Arrays up to this size are compared by value, since not every write shows otherwise."""
_SCALARS = (int, float, str, bytes, torch.dtype, torch.device, np.generic)


class Change(NamedTuple):
    path: str
    old: Any
    new: Any
    undo: Callable[[], object]
    holder: int
    """The id of the container or the object that has changed."""
    key: object = None


class _Container(NamedTuple):
    path: str
    live: Any
    views: tuple[Any, ...]
    """They follow it: its keys and values, or its items."""
    copies: tuple[list[Any], ...]


class _Value(NamedTuple):
    path: str
    holder: object
    key: object
    read: Callable[[], Any]
    value: Any
    write: Callable[[Any], object]


class ChangeDetector:
    def __init__(self) -> None:
        self._containers: list[_Container] = []
        self._values: list[_Value] = []
        self._contents: list[_Value] = []
        """Compared by equality, where all else is compared by identity."""
        self._frozen: set[int] = set()
        self._empty: list[Any] = []
        self._empty_paths: list[str] = []
        self._views: list[Any] = []
        self._lengths: list[int] = []
        self._members: list[Any] = []

    def are_current(self) -> bool:
        """Quick enough for every call. It may be False where `changes` finds nothing but equal values."""
        try:
            return (
                not any(self._empty)
                and list(map(len, self._views)) == self._lengths
                and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._members))
                and all(each.read() is each.value for each in self._values)
                and all(each.read() == each.value for each in self._contents)
            )
        except (RuntimeError, ValueError):  # another thread is changing a dict, or a variable was deleted
            return False

    def changes(self) -> Iterator[Change]:
        filled = (
            _container(path, each) for path, each in zip(self._empty_paths, self._empty, strict=True) if each
        )
        for container in (*self._containers, *filled):
            now = tuple(map(list, container.views))
            if not all(map(_are_identical, container.copies, now)):
                yield from (_changed_entries if len(now) == 2 else _changed_items)(container, now)
        for values, same in ((self._values, is_equal), (self._contents, operator.eq)):
            for each in values:
                if not same(each.value, new := each.read()):
                    undo = partial(each.write, each.value)
                    yield Change(each.path, each.value, new, undo, id(each.holder), each.key)

    def values(self) -> dict[str, Any]:
        """What was there, by path."""
        found = {each.path: each.value for each in (*self._values, *self._contents)}
        found |= {path: [] for path in self._empty_paths}
        for path, _, _, copies in self._containers:
            found |= (
                {_entry(path, k): v for k, v in zip(*copies, strict=False)}
                if copies[1:]
                else {path: copies[0]}
            )
        return found

    def add_table(self, path: str, table: dict[Any, Any]) -> list[tuple[Any, Any]]:
        base: Any = _base_of(table)
        return list(zip(*self._add(path, table, base.keys(table), base.values(table)), strict=False))

    def add_class(self, kind: type) -> list[tuple[str, Any]]:
        return list(
            zip(*self._add(kind.__name__, kind, vars(kind).keys(), vars(kind).values()), strict=False)
        )

    def add_items(self, path: str, items: Any) -> list[Any]:
        return self._add(path, items, items)[0]

    def add_key(self, path: str, table: dict[str, Any], key: str) -> None:
        read = partial(table.get, key, ABSENT)
        self._values.append(_Value(path, table, key, read, read(), partial(_put, table, key)))

    def add_attribute(self, path: str, owner: object, name: str) -> Any:
        def write(value: Any) -> None:
            object.__delattr__(owner, name) if value is ABSENT else object.__setattr__(owner, name, value)

        read = partial(getattr, owner, name, ABSENT)
        self._values.append(_Value(path, owner, name, read, read(), write))
        return self._values[-1].value

    def add_reading(
        self, path: str, owner: object, read: Callable[[], Any], write: Callable[[Any], object] = id
    ) -> None:
        self._values.append(_Value(path, owner, None, read, read(), write))

    def add_array(self, path: str, item: Any) -> None:
        def read() -> object:
            return (view := np.asarray(item)).shape, view.dtype, view.tobytes()

        def write(old: Any) -> None:
            if isinstance(item, np.ndarray):
                item[...] = np.frombuffer(old[2], old[1]).reshape(old[0])
            else:
                del item[:]
                item.extend(np.frombuffer(old[2], old[1]).tolist())

        self._contents.append(_Value(path, item, None, read, read(), write))

    def add_tensor(self, path: str, tensor: torch.Tensor) -> None:
        read = partial(_outline, tensor)
        self._contents.append(_Value(path, tensor, None, read, read(), id))

    def add_frozen(self, tensor: torch.Tensor, data: bytes) -> None:
        """A large tensor of which a graph holds a copy is worth comparing in full."""
        if tensor.is_cpu and len(data) > CHECKED_BYTES and id(tensor) not in self._frozen:
            self._frozen.add(id(tensor))
            words = np.dtype(np.uint8 if len(data) % 8 else np.uint64)
            frozen = np.frombuffer(data, words)

            def read() -> bool:
                return tensor.nbytes == len(data) and np.array_equal(bytes_of(tensor).view(words), frozen)

            self._contents.append(
                _Value(f"a tensor of shape {list(tensor.shape)}", tensor, None, read, value=True, write=id)
            )

    def add_empty(self, path: str, container: Any) -> None:
        """For a plain dict, list or set. A module has a dozen of these."""
        self._empty.append(container)
        self._empty_paths.append(path)

    def _add(self, path: str, live: Any, *views: Any) -> tuple[list[Any], ...]:
        copies = tuple(map(list, views))
        self._containers.append(_Container(path, live, views, copies))
        for view, copy in zip(views, copies, strict=False):
            self._views.append(view)
            self._lengths.append(len(copy))
            self._members += copy
        return copies


def _container(path: str, once_empty: Any) -> _Container:
    views = (once_empty.keys(), once_empty.values()) if isinstance(once_empty, dict) else (once_empty,)
    return _Container(path, once_empty, views, ([],) * len(views))


def is_equal(old: Any, new: Any) -> bool:
    """Whether no code could tell them apart by their values. True is not 1, and 1 is not 1.0."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is dict:
        return is_equal(list(old.items()), list(new.items()))
    if type(old) in (tuple, list):
        return len(old) == len(new) and all(map(is_equal, old, new))
    return isinstance(old, _SCALARS) and bool(old == new) and (old != 0 or repr(old) == repr(new))


def _are_identical(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(operator.is_, old, new))


def _changed_entries(container: _Container, now: tuple[list[Any], ...]) -> Iterator[Change]:
    path, live, _, copies = container
    old, new = dict(zip(*copies, strict=False)), dict(zip(*now, strict=False))
    for key in old | new:
        before, after = old.get(key, ABSENT), new.get(key, ABSENT)
        is_bookkeeping = isinstance(key, str) and key.startswith(("__", INTERNAL)) and before is ABSENT
        if not (is_equal(before, after) or is_bookkeeping):
            undo = partial(_put_back, live, old, key)
            yield Change(_entry(path, key), before, after, undo, id(live), key)
    if old.keys() == new.keys() and list(old) != list(new) and not isinstance(live, type):
        yield Change(path, list(old), list(new), partial(_put_in_order, live, list(old)), id(live))


def _changed_items(container: _Container, now: tuple[list[Any], ...]) -> Iterator[Change]:
    path, live, _, (old,) = container

    def undo() -> None:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(old)

    if not (set(old) == set(now[0]) if isinstance(live, set) else is_equal(old, now[0])):
        yield Change(path, old, now[0], undo, id(live))


def _put_back(table: Any, old: dict[Any, Any], key: Any) -> None:
    was_removed = not isinstance(table, type) and not dict.__contains__(table, key)
    _put(table, key, old.get(key, ABSENT))
    if was_removed:
        _put_in_order(table, list(old))


def _put_in_order(table: Any, keys: list[Any]) -> None:
    for key in keys:
        if (value := dict.get(table, key, ABSENT)) is not ABSENT:
            _put(table, key, ABSENT)
            _put(table, key, value)


def _put(table: Any, key: Any, value: Any) -> None:
    """Past whatever a subclass does on assignment."""
    if isinstance(table, type):
        type.__delattr__(table, key) if value is ABSENT else type.__setattr__(table, key, value)
    elif value is ABSENT:
        _base_of(table).__delitem__(table, key)
    else:
        _base_of(table).__setitem__(table, key, value)


def _base_of(table: dict[Any, Any]) -> Any:
    return collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict


def _entry(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def _outline(tensor: torch.Tensor) -> object:
    version = torch_compat.version_of(tensor)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return version
    with torch_compat.without_torch_dispatch(), torch_compat.without_torch_function():
        is_cheap = tensor.is_cpu and tensor.nbytes <= CHECKED_BYTES
        contents = zlib.crc32(bytes_of(tensor)) if is_cheap else tensor.data_ptr()
    return version, tensor.requires_grad, tensor.shape, tensor.dtype, contents
