"""Which Python objects are constants, which can be looked into, and which hold state that cannot be read."""

from __future__ import annotations

import _thread
import collections
import datetime
import decimal
import enum
import functools
import logging
import operator
import os
import random
import re
import sys
import types
import typing
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from meshwright import torch_compat
from meshwright.devices.registry import all_vendors

T = TypeVar("T")

INTERNAL = "_meshwright"
"""How our own attributes on a model and its tensors begin."""
SHARD = f"{INTERNAL}_shard"
"""On a tensor that is one rank's part of a weight, or was computed from one."""
IS_INTERNAL = f"{INTERNAL}_internal"
"""An attribute of those of our classes whose instances a model holds, and that are not to be looked into."""

_CONSTANTS = (
    *(type(None), int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented)),
    *(enum.Enum, re.Pattern, decimal.Decimal, datetime.date, datetime.timedelta, datetime.time),
    *(operator.itemgetter, operator.attrgetter, operator.methodcaller, np.generic, np.dtype),
    *(types.CodeType, types.GenericAlias, types.UnionType, typing.TypeVar, logging.Logger),
    *(_thread.LockType, _thread.RLock, torch_compat.OpOverload, torch_compat.OpOverloadPacket),
)
_TRANSPARENT = {
    *(object, types.SimpleNamespace, typing.Generic, BaseException, Exception),
    *(tuple, list, set, frozenset, dict, collections.deque, collections.OrderedDict, collections.defaultdict),
}
_FOUNDATIONS = {
    *sys.stdlib_module_names,
    "torch",
    "numpy",
    "sympy",
    "mpmath",
    "typing_extensions",
    "meshwright",
}
_REPEATABLE = (
    "random _random numpy.random torch.random torch.cuda.random time datetime _datetime uuid secrets"
)
_OUTSIDE = (
    "io _io os posix posixpath genericpath pathlib glob shutil tempfile mmap sqlite3 shelve socket _socket "
    "select ssl http urllib subprocess multiprocessing concurrent asyncio ctypes torch.serialization"
)
_AMBIENT = tuple(f"{name}." for name in f"{_REPEATABLE} {_OUTSIDE}".split())
_AMBIENT_FUNCTIONS = (input, eval, exec, globals, np.load, np.save, np.loadtxt, np.fromfile)
_FOLLOWED = (os.environ, os.getenv, random.Random, np.random.default_rng, datetime.timedelta)
"""`ReadTracer` sees which variables are read, and whether a new generator is given a seed."""
_GLOBAL_GENERATORS = (random._inst, np.random.mtrand._rand)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.lru_cache(maxsize=4096)(function)


def is_foundation(module: str) -> bool:
    """Whether it is part of Python, torch or NumPy, whose workings are known, and not of a model."""
    return module.partition(".")[0] in _foundations()


@functools.cache
def _foundations() -> set[str]:
    """A vendor's package for torch counts as torch: it replaces torch's functions with its own."""
    return _FOUNDATIONS | {each.torch_module.partition(".")[0] for each in all_vendors() if each.torch_module}


@_per_class
def is_constant(kind: type) -> bool:
    if issubclass(kind, _CONSTANTS) or kind.__module__ == "typing" or getattr(kind, IS_INTERNAL, False):
        return True
    is_torchs_value = kind.__module__.partition(".")[0] == "torch" and is_native(kind)
    return is_torchs_value and not issubclass(kind, torch.Generator | torch.Tensor | tuple)


@_per_class
def is_transparent(kind: type) -> bool:
    """Whether all of an instance's state is in its items and attributes."""
    return issubclass(kind, tuple) or all(base in _TRANSPARENT for base in kind.__mro__ if is_native(base))


@_per_class
def slots_of(kind: type) -> list[str]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return [name for name, each in members if isinstance(each, types.MemberDescriptorType)]


def is_native(kind: type) -> bool:
    is_written_in_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    has_native_start = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return not is_written_in_python or has_native_start or type(kind).__name__ == "pybind11_type"


def is_ambient(item: Any) -> bool:
    """Whether it belongs to the clock, a global random generator, the files or the like."""
    if any(item is each for each in _FOLLOWED):
        return False
    return f"{_home(item)}.".startswith(_AMBIENT) or any(item is each for each in _AMBIENT_FUNCTIONS)


def is_repeatable(item: Any) -> bool:
    """Of an ambient object: whether using it changes nothing but the state of the global generators."""
    return f"{_home(item)}.".startswith(tuple(f"{name}." for name in _REPEATABLE.split()))


def _home(item: Any) -> str:
    if isinstance(item, types.ModuleType):
        return item.__name__
    if isinstance(item, types.BuiltinFunctionType) and isinstance(item.__self__, type):
        return item.__self__.__module__
    is_method = (
        isinstance(item, types.BuiltinFunctionType | types.MethodType) or "cython" in type(item).__name__
    )
    if is_method and any(getattr(item, "__self__", None) is each for each in _GLOBAL_GENERATORS):
        return "random"
    is_code = isinstance(item, type | types.FunctionType | types.BuiltinFunctionType)
    return str(item.__module__ if is_code else type(item).__module__)
