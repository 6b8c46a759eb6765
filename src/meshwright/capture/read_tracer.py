"""Follows a model's Python while it is captured, line by line, to learn what it reads.

Each line is seen before it runs. So a line that would use an iterator, the clock or anything else whose state
cannot be guarded is stopped in time, and an error that the model catches is known all the same.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.fingerprint import is_installed
from meshwright.capture.graph_breaks import GraphBreaks
from meshwright.capture.object_kinds import is_foundation, is_repeatable
from meshwright.capture.patching import replaced
from meshwright.capture.snapshot import Snapshot
from meshwright.capture.source_lines import Line, catches_errors, lines_of
from meshwright.torch_compat import FakeTensor, tree_leaves

_Tracer = Callable[[types.FrameType, str, Any], Any]
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})
_ABOUT_CLASSES = frozenset({"type", "__class__", "isinstance", "isscalar"})
_NUMBERS = frozenset({"int", "float", "Integral", "Real", "Number", "isscalar"})
_ABOUT_SIZES, _SIZES = frozenset({"shape", "size", "numel"}), (torch.SymInt, torch.SymFloat, torch.Size)
_READ_VARIABLE = type(os.environ).__getitem__.__code__
_TAKE_ENTROPY = (random.Random.seed.__code__, random.SystemRandom.getrandbits.__code__)
_CAN_PAUSE = sys.version_info < (3, 12)
"""Later versions prepare all code anew whenever tracing is switched."""


@dataclass
class Reads:
    """What the captures of a model have read, which later calls must find unchanged."""

    chains: dict[tuple[int, tuple[str, ...]], dict[str, Any]] = field(default_factory=dict)
    """The scope in which each chain of names starts, by its id and the chain."""
    names: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    """Of the environment."""
    frozen: dict[int, tuple[torch.Tensor, bytes]] = field(default_factory=dict)
    """The tensors that became literals."""
    arguments: dict[int, object] = field(default_factory=dict)
    """Functions and the like that were passed in."""
    assigned: set[str] = field(default_factory=set)
    """The paths to which `forward` has assigned."""

    def forget(self) -> None:
        """The objects that only the dropped graphs depended on."""
        self.frozen.clear()
        self.arguments.clear()

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.note_names(self.names)
        snapshot.add("an argument", *self.arguments.values())
        for (_, chain), scope in self.chains.items():
            snapshot.follow(scope, chain)
        for name in self.variables:
            snapshot.watch_variable(name)
        for tensor, data in self.frozen.values():
            snapshot.probes.add_frozen(tensor, data)


@dataclass
class ReadTracer:
    snapshot: Snapshot
    reads: Reads
    graph_breaks: GraphBreaks
    has_symbols: bool
    expendable: Collection[int] = ()
    """The ids of opaque objects that were copied for this run."""
    opaque_arguments: dict[str, object] = field(default_factory=dict)
    """By the names that lead to them."""
    caught: list[tuple[BaseException, bool]] = field(default_factory=list)
    """The errors that passed through the model's code, and whether that code was the user's own."""
    stores: set[str] = field(default_factory=set)
    """The names of the attributes that were assigned."""
    classified: list[FakeTensor] = field(default_factory=list)
    """The tensors whose class the user's code has asked for."""
    asks_grad_mode: bool = False
    _tracers: dict[int, tuple[types.CodeType, _Tracer | None]] = field(default_factory=dict)
    _met: set[int] = field(default_factory=set)
    _suspects: dict[str, object] = field(default_factory=dict)
    _frames: list[types.FrameType] = field(default_factory=list)
    _is_paused: bool = False

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        self._list_suspects()
        before, ask = sys.gettrace(), torch.is_grad_enabled

        def is_grad_enabled() -> bool:
            self.asks_grad_mode |= bool(self._frames) and sys._getframe(1) is self._frames[-1]
            return ask()

        with replaced(torch, "is_grad_enabled", is_grad_enabled):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(before)

    def pause(self) -> object:
        """For work that is not the model's. Returns what `resume` takes."""
        state, self._is_paused = (self._is_paused, sys.gettrace()), True
        if _CAN_PAUSE:
            sys.settrace(None)
        return state

    def resume(self, state: Any) -> None:
        self._is_paused, tracer = state
        if _CAN_PAUSE:
            sys.settrace(tracer)

    def would_catch(self) -> bool:
        """Whether the model would go on if the operator that it is calling failed."""
        return any(map(catches_errors, self._frames))

    def _on_call(self, frame: types.FrameType, event: str, arg: Any) -> _Tracer | None:
        if self._is_paused:
            return None
        known = self._tracers.get(id(frame.f_code))
        if known is None:
            known = self._tracers[id(frame.f_code)] = (frame.f_code, self._tracer_for(frame))
        return known[1] and known[1](frame, event, arg)

    def _tracer_for(self, frame: types.FrameType) -> _Tracer | None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if code.co_name == "_find_and_load":
            return self._on_import
        if code is _READ_VARIABLE or code in _TAKE_ENTROPY:
            return self._on_ambient_call
        if is_foundation(module) or (code.co_filename == "<string>" and module.startswith("namedtuple")):
            return None
        lines, is_users = lines_of(code, code.co_firstlineno), not is_installed(module)

        def tracer(frame: types.FrameType, event: str, arg: Any) -> _Tracer:
            if event == "line" and (line := lines.get(frame.f_lineno)):
                self._on_line(frame, line, is_users)
            elif event == "call":
                self._frames.append(frame)
                self._note_memoized(frame)
            elif event == "return" and frame in self._frames:
                if code.co_name == "<genexpr>" and (line := lines.get(frame.f_lineno)):
                    self._on_line(frame, line, is_users)  # its variable had no value when the line began
                self._frames.remove(frame)
            elif event == "exception" and not isinstance(arg[1], StopIteration | GeneratorExit):
                self.caught.append((arg[1].with_traceback(arg[2]), is_users))
            return tracer

        return tracer

    def _note_memoized(self, frame: types.FrameType) -> None:
        """They must not be left holding fakes. One decorator's code runs around many, so each call counts."""
        for name in frame.f_code.co_freevars:
            if isinstance(value := frame.f_locals.get(name), functools._lru_cache_wrapper):
                self.snapshot.add(name, value)

    def _on_ambient_call(self, frame: types.FrameType, event: str, arg: Any) -> None:
        if frame.f_code is _READ_VARIABLE:
            if self._frames and isinstance(name := frame.f_locals["key"], str):
                self.reads.variables.add(name)
                self.snapshot.watch_variable(name)
        elif frame.f_locals.get("a") is None and self._frames:
            self.graph_breaks.refuse(
                "makes a generator without a seed, which a graph would do only once", may_go_on=True
            )

    def _on_import(self, frame: types.FrameType, event: str, arg: Any) -> _Tracer:
        self._is_paused = event != "return"
        return self._on_import

    def _on_line(self, frame: types.FrameType, line: Line, is_users: bool) -> None:
        if id(line) not in self._met:
            self._met.add(id(line))
            self._read(frame, line)
        if self._suspects:
            may_name_any = is_users and "self" in line.names and not _BY_ANY_NAME.isdisjoint(line.names)
            for name in self._suspects.keys() if may_name_any else self._suspects.keys() & line.names:
                item = self._suspects[name]
                what = f"`{name}`, whose {type(item).__name__} has state that a graph cannot follow"
                self.graph_breaks.refuse(
                    f"uses {what}", id(item) in self.expendable or (is_repeatable(item) and _is_code(item))
                )
        if not _ABOUT_CLASSES.isdisjoint(line.names):
            self._check_type_question(frame, line, is_users)

    def _read(self, frame: types.FrameType, line: Line) -> None:
        chains = [(frame.f_globals, chain) for chain in line.globals]
        chains += [(sys.modules, chain) for chain in line.imports]
        for first, *rest in line.locals:
            value = frame.f_locals.get(first) if rest else None
            if rest and isinstance(value, types.ModuleType):
                chains.append((sys.modules, (value.__name__, *rest)))
            elif isinstance(value, functools._lru_cache_wrapper):  # it must not be left holding fakes
                self.snapshot.add(first, value)
        self.reads.names |= line.names
        self.stores |= line.stores
        self.snapshot.note_names(line.names)
        for scope, chain in chains:
            if ambient := self.snapshot.follow(scope, chain):
                self.graph_breaks.refuse(
                    f"uses `{'.'.join(chain)}`, which a graph would do only once", is_repeatable(ambient)
                )
            else:
                self.reads.chains[id(scope), chain] = scope
        if "is_inference_mode_enabled" in line.names:
            self.graph_breaks.refuse(
                "asks for inference mode, which capture itself switches on", may_go_on=True
            )
        self.asks_grad_mode |= ("is_grad_enabled",) in line.globals
        self._list_suspects()

    def _list_suspects(self) -> None:
        opaque = self.snapshot.opaque.items()
        named = {name: item for key, item in opaque for name in self.snapshot.names_of(key)}
        self._suspects = named | self.opaque_arguments

    def _check_type_question(self, frame: types.FrameType, line: Line, is_users: bool) -> None:
        """A fake tensor and a symbolic size are of other classes than the real ones."""
        asked = [line.locals[index] for index in line.classes_of]
        asked += [chain[: chain.index("__class__")] for chain in line.locals if "__class__" in chain]
        subjects = [_value_of(frame, chain) for chain in asked if is_users]
        self.classified += (fakes := [each for each in subjects if isinstance(each, FakeTensor)])
        asks_exactly = ("type",) in line.globals or "__class__" in line.names
        if fakes or (asks_exactly and not line.names.isdisjoint(("Tensor", "Parameter"))):
            self.graph_breaks.refuse("asks for a tensor's class, and capture uses stand-ins", may_go_on=True)
        if self.has_symbols and is_users and not _NUMBERS.isdisjoint(line.names):
            named = [frame.f_locals.get(name) for name in line.names]
            # A `match` has its subject on another line.
            values = tree_leaves(named if line.locals else list(frame.f_locals.values()))
            if not _ABOUT_SIZES.isdisjoint(line.names) or any(isinstance(each, _SIZES) for each in values):
                self.graph_breaks.refuse("asks for the class of a size", cause=TypeError())


def _value_of(frame: types.FrameType, chain: tuple[str, ...]) -> object:
    """As far as that can be told without running any of the model's code."""
    value = frame.f_locals.get(chain[0])
    for name in chain[1:]:
        tables = (
            (*torch_compat.weight_tables(value), torch_compat.child_table(value))
            if isinstance(value, torch.nn.Module)
            else ()
        )
        value = next((dict.get(table, name) for table in tables if name in table), None)
    return value


def _is_code(item: object) -> bool:
    return isinstance(
        item, type | types.FunctionType | types.BuiltinFunctionType | types.MethodType | types.ModuleType
    )
