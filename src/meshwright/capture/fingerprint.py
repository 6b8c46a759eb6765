"""A digest of everything about an object that could change what it computes: its state and its code."""

from __future__ import annotations

import array
import collections
import datetime
import decimal
import enum
import functools
import hashlib
import logging
import operator
import re
import sys
import types
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from meshwright.capture.graph import bytes_of
from meshwright.capture.object_kinds import IS_INTERNAL, SHARD, slots_of
from meshwright.capture.own_forward import OWN_FORWARD

_SCALARS = (
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    torch.dtype,
    torch.device,
    decimal.Decimal,
    datetime.date,
    datetime.timedelta,
    datetime.time,
    re.Pattern,
    operator.itemgetter,
    operator.attrgetter,
    operator.methodcaller,
    np.dtype,
)


def fingerprint(item: object) -> str:
    """Equal in every process for equal objects. Parameters count by shape and dtype, not by value."""
    digest = _Digest()
    digest.add(item)
    return digest.hash.hexdigest()


def argument_fingerprint(item: object) -> str:
    """Of a function or the like that is passed to a model: with all that it holds, parameters' values too."""
    digest = _Digest(is_thorough=True)
    digest.add(item)
    return digest.hash.hexdigest()


def installed_fingerprint(item: object, unread: Iterable[object]) -> str | None:
    """None if `item` reaches code outside installed packages, which might read anything."""
    digest = _Digest()
    digest.seen |= {id(each): (-1, each) for each in unread}
    digest.add(item)
    return digest.hash.hexdigest() if all(map(is_installed, digest.modules)) else None


@functools.cache
def is_installed(name: str) -> bool:
    """Whether a module belongs to Python, to an installed package or to us, and so not to the user."""
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names or package in ("torch", "meshwright"):
        return True
    return "-packages" in (getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")


class _Digest:
    def __init__(self, is_thorough: bool = False) -> None:
        self._is_thorough = is_thorough
        self.hash = hashlib.sha256()
        self.modules: set[str] = set()
        self.seen: dict[int, tuple[int, object]] = {}

    def _write(self, *parts: object) -> None:
        self.hash.update(repr(parts).encode())

    def add(self, item: Any) -> None:
        if isinstance(item, _SCALARS):
            self._write(item)
        elif isinstance(item, list | tuple | set | frozenset) and not item:
            self._write(type(item).__name__)
        elif isinstance(item, tuple):
            self._add_all(item)
        elif id(item) in self.seen:
            self._write("again", self.seen[id(item)][0])
        else:
            self.seen[id(item)] = (len(self.seen), item)
            self._add_new(item)

    def _add_all(self, items: Any) -> None:
        self._write(len(items))
        for each in items:
            self.add(each)

    def _add_new(self, item: Any) -> None:
        if isinstance(item, torch.Tensor):
            self._write(item.shape, item.dtype)
            counts_values = self._is_thorough or not isinstance(item, torch.nn.Parameter)
            if counts_values and not (item.is_meta or SHARD in vars(item)):
                self.hash.update(bytes_of(item))
        elif getattr(type(item), IS_INTERNAL, False) or OWN_FORWARD in getattr(item, "__dict__", ()):
            self._write(type(item).__name__)  # a split model, which watches itself
        elif isinstance(item, bytearray | array.array | memoryview):
            self.hash.update(bytes(item))
        elif isinstance(item, np.ndarray | np.generic):
            self._write(item.shape, item.dtype, item.tobytes())
        elif isinstance(item, types.ModuleType | logging.Logger):
            self._write(getattr(item, "__name__", ""))
        elif isinstance(item, type):
            self._add_class(item)
        elif isinstance(item, types.FunctionType):
            self._add_function(item)
        elif isinstance(item, types.CodeType):
            self._add_all((item.co_code, item.co_names, item.co_consts))
        elif isinstance(item, types.MethodType):
            self._add_all((item.__func__, item.__self__))
        elif isinstance(item, functools.partial):
            self._add_all((item.func, item.args, item.keywords))
        elif isinstance(item, set | frozenset):
            self._add_all(sorted(map(fingerprint, item)))
        elif isinstance(item, list | collections.deque):
            self._add_all(item)
        elif isinstance(item, dict):
            self._add_all(list(item.items()))
        else:
            self._write(getattr(item, "__qualname__", None))
            slots = [getattr(item, name, None) for name in slots_of(type(item))]
            self._add_all((type(item), dict(getattr(item, "__dict__", {})), *slots))
            if isinstance(item, types.BuiltinFunctionType) and self._is_thorough:
                self.add(item.__self__)

    def _add_class(self, kind: type) -> None:
        self._write(kind.__module__, kind.__qualname__)
        if _is_followed(kind.__module__):
            self._add_all(kind.__bases__)
            self._add_source_of(kind.__module__)
            for name, member in vars(kind).items():
                if isinstance(member, (types.FunctionType, *_SCALARS)) and name != "__doc__":
                    self._add_all((name, member))

    def _add_function(self, function: types.FunctionType) -> None:
        """Its code, and the functions and numbers that it names, so that a patched helper is noticed."""
        module = function.__globals__.get("__name__", "")
        self._write(module, function.__qualname__)
        if not _is_followed(module):
            return
        self._add_source_of(module)
        self.add(function.__code__)
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        if is_installed(module):  # a library's own text includes ids made at import
            named = [each for each in named if not isinstance(each, str)]
        held = (*closure_of(function), *(function.__defaults__ or ()))
        for each in (*named, *held):
            if isinstance(each, (types.FunctionType, torch.Tensor, *_SCALARS)):
                self.add(each)
        if self._is_thorough:
            self._add_all((*held, function.__kwdefaults__))

    def _add_source_of(self, name: str) -> None:
        self.modules.add(name)
        module = sys.modules.get(name)
        file = vars(module).get("__file__") if module else None
        if file and id(file) not in self.seen and Path(file).is_file():
            self.seen[id(file)] = (len(self.seen), file)
            self.hash.update(Path(file).read_bytes())


def closure_of(function: types.FunctionType) -> list[Any]:
    empty = types.CellType()
    return [cell.cell_contents for cell in function.__closure__ or () if cell != empty]


def _is_followed(module: str) -> bool:
    """Python and torch are known by their versions."""
    package = module.partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names
