"""Arguments and results as a description of their structure, and a flat list of what varies.

A description is nested tuples of plain data, so it can be compared, stored and sent to other ranks:

    ("leaf", i)                      the i-th tensor; in a result also a size
    ("host", leaf)                   in a result, a tensor that the model left on the CPU
    ("counter", i)                   the i-th whole number that changes from call to call
    ("plain", value)                 None, a bool, an int or a string
    ("float" | "torch", text)        a float; a dtype or the like
    ("class", name)                  a class itself
    ("device",)                      the rank's device
    ("seen", i)                      the i-th object among the arguments
    ("opaque", digest)               an argument that cannot be looked into, such as a function
    ("object", class, items, attributes)
"""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from meshwright.capture.device_names import AbsentDevice
from meshwright.capture.fingerprint import argument_fingerprint
from meshwright.capture.object_kinds import IS_INTERNAL, is_transparent, slots_of
from meshwright.errors import CaptureError
from meshwright.sharding.op import from_name, name_of

Tree: TypeAlias = Sequence[Any]

LAYOUTS = "_meshwright_layouts"
"""The attribute under which an object that holds shards remembers how they are laid out."""

_PLAIN = frozenset({type(None), bool, int, str})
_SYMBOLIC = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_OPAQUE = (type, enum.Enum, types.FunctionType, types.MethodType, types.BuiltinFunctionType, types.ModuleType)
_classes: dict[str, type] = {}


@dataclass
class Flattener:
    """Describes structures, and collects their leaves."""

    is_counter: Callable[[object, str], bool] | None = None
    for_result: bool = False
    is_on_host: Callable[[torch.Tensor], bool] | None = None
    leaves: list[Any] = field(default_factory=list)
    counters: list[int] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)
    spans: dict[int, tuple[range, range]] = field(default_factory=dict)
    """For each of `objects`, the leaves and the objects that were first met inside it."""
    _seen: dict[int, Tree] = field(default_factory=dict)

    def know(self, objects: Iterable[Any]) -> None:
        """Describe these objects by their position from now on."""
        self._seen.update({id(each): ("seen", index) for index, each in enumerate(objects)})

    def describe(self, item: Any) -> Tree:
        kind = type(item)
        if kind in _PLAIN:
            # True equals 1, but the two must not share a graph.
            return ("plain", item, "bool") if kind is bool else ("plain", item)
        seen = self._seen.get(id(item))
        if not seen and isinstance(item, _SYMBOLIC):
            self.leaves.append(item)
            seen = self._seen[id(item)] = ("leaf", len(self.leaves) - 1)
        if seen:
            is_on_host = self.is_on_host and isinstance(item, torch.Tensor) and self.is_on_host(item)
            return ("host", seen) if is_on_host else seen
        if kind is torch.device or kind is AbsentDevice:
            return ("device",)
        if isinstance(item, float):
            return ("float", repr(float(item)))
        if isinstance(item, type):
            return ("class", _label(item))
        if kind is torch.dtype:
            return ("torch", name_of(item))
        index, first_leaf = len(self.objects), len(self.leaves)
        self.objects.append(item)
        if not self.for_result:
            self._seen[id(item)] = ("seen", index)
        tree = self.contents(item)
        self.spans[index] = (range(first_leaf, len(self.leaves)), range(index, len(self.objects)))
        return tree

    def contents(self, item: Any) -> Tree:
        items: tuple[Any, ...] = ()
        if isinstance(item, dict):
            items = tuple([(self.describe(key), self.describe(each)) for key, each in item.items()])
        elif isinstance(item, list | tuple):
            items = tuple([self.describe(each) for each in item])
        elif type(item) is collections.deque:
            items = tuple([self.describe(each) for each in (item.maxlen, *item)])
        elif isinstance(item, _OPAQUE) or not _is_plain_object(item):
            if self.for_result:
                raise CaptureError(
                    f"The model returns a {type(item).__name__}, which a graph cannot produce. "
                    "Return tensors and numbers, in tuples, lists, dicts or objects."
                )
            return ("opaque", argument_fingerprint(item))
        attributes: list[tuple[str, Tree]] = []
        for name in _attribute_names(item):
            each = getattr(item, name)
            if type(each) is int and self.is_counter and self.is_counter(item, name):
                self.counters.append(each)
                attributes.append((name, ("counter", len(self.counters) - 1)))
            else:
                attributes.append((name, self.describe(each)))
        return ("object", _label(type(item)), items, tuple(attributes))


@dataclass
class Builder:
    """Builds the structures that a `Flattener` described. It calls no constructor."""

    leaves: Sequence[Any]
    objects: list[Any]
    device: torch.device
    counters: Sequence[Any] = ()
    originals: Sequence[Any] | None = None
    """When copying arguments: their objects. `objects` then collects the copies."""

    def build(self, tree: Tree) -> Any:
        match tree[0]:
            case "leaf":
                return self.leaves[tree[1]]
            case "host":
                return self.build(tree[1]).cpu()
            case "plain":
                return tree[1]
            case "seen":
                return self.objects[tree[1]]
            case "device":
                return self.device
            case "counter":
                return self.counters[tree[1]]
            case "class":
                return _class_named(tree[1])
            case "float":
                return float(tree[1])
            case "torch":
                return from_name(tree[1])
        index = len(self.objects)
        if self.originals is not None:
            self.objects.append(self.originals[index])
            if tree[0] == "opaque":
                return self.objects[index]
        built = self._new(_class_named(tree[1]), tree)
        if self.originals is not None:
            self.objects[index] = built
        self.refill(built, tree)
        return built

    def _new(self, kind: Any, tree: Tree) -> Any:
        if issubclass(kind, tuple):
            items = [self.build(each) for each in tree[2]]
            return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
        if kind is collections.deque:
            return kind(maxlen=self.build(tree[2][0]))
        base: Any = next(
            base for base in (collections.OrderedDict, dict, list, object) if issubclass(kind, base)
        )
        return (kind if kind is types.SimpleNamespace else base).__new__(kind)

    def refill(self, item: Any, tree: Tree) -> None:
        """Give an existing object the contents that `tree` describes."""
        if isinstance(item, dict):
            base: Any = collections.OrderedDict if isinstance(item, collections.OrderedDict) else dict
            entries = [(self.build(key), self.build(each)) for key, each in tree[2]]
            base.clear(item)
            for key, each in entries:
                base.__setitem__(item, key, each)
        elif isinstance(item, list):
            item[:] = [self.build(each) for each in tree[2]]
        elif isinstance(item, collections.deque):
            items = [self.build(each) for each in tree[2][1:]]
            item.clear()
            item.extend(items)
        attributes = {name: self.build(each) for name, each in tree[3]}
        for name in set(_attribute_names(item)) - attributes.keys():
            object.__delattr__(item, name)
        for name, each in attributes.items():
            object.__setattr__(item, name, each)


def members(item: Any) -> list[Any]:
    """What an object refers to directly. A call changed the object if these are no longer the same."""
    if isinstance(item, _OPAQUE):
        return []
    items = [*item] if isinstance(item, dict | list | collections.deque) else []
    items += item.values() if isinstance(item, dict) else ()
    return items + [getattr(item, name) for name in _attribute_names(item)]


def _is_plain_object(item: Any) -> bool:
    """Whether all of an object's state is in its attributes, and none in a base class written in C."""
    kind: Any = type(item)
    if kind is object or getattr(kind, IS_INTERNAL, False):
        return False
    return kind is types.SimpleNamespace or (kind.__new__ is object.__new__ and is_transparent(kind))


def _attribute_names(item: Any) -> list[str]:
    names = [name for name in getattr(item, "__dict__", ()) if name != LAYOUTS]
    kind: Any = type(item)
    slots = slots_of(kind)
    return names + [name for name in slots if hasattr(item, name)] if slots else names


def _label(kind: type) -> str:
    label = f"{kind.__module__}:{kind.__qualname__}"
    _classes[label] = kind
    return label


def _module_of(kind: type) -> str:
    return str(vars(kind).get("__module__", kind.__module__))


def _class_named(label: str) -> type:
    """Looks among the classes that are already defined. Nothing is imported."""
    if label not in _classes:
        pending, visited, (module, _, name) = [object], set(), label.partition(":")
        while pending:
            for kind in type.__subclasses__(pending.pop()):
                if id(kind) not in visited:
                    visited.add(id(kind))
                    pending.append(kind)
                    if kind.__qualname__ == name and _module_of(kind) == module:
                        _classes[label] = kind
    if label not in _classes:
        raise CaptureError(f"The model returns a {label}, which this rank has not imported. Import it first.")
    return _classes[label]
