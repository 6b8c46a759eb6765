"""Notices when someone changes the model that a split model was copied from, expecting the copy to follow.

The original may also be run, and trained, beside its copy. What that changes does not count.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from meshwright import torch_compat
from meshwright.capture.change_detection import ABSENT, Change, is_equal
from meshwright.capture.fingerprint import is_installed
from meshwright.capture.graph import Graph
from meshwright.capture.object_kinds import is_constant
from meshwright.capture.read_tracer import Reads
from meshwright.capture.snapshot import Snapshot
from meshwright.capture.source_lines import lines_of
from meshwright.errors import ShardingError
from meshwright.weights.shard import shard_in
from meshwright.weights.sources import select

_TORCHS = frozenset(vars(torch.nn.Module())) - {"training"}
_SET_BY_SAVING = ("dtype", "architectures", "transformers_version")
"""transformers writes these to a model's config when it saves the model."""

gathered: Any = WeakIdKeyDictionary()
"""The tensors that were gathered from a split model, and so bring the original nothing new."""
_trained_copies: Any = WeakIdKeyDictionary()
"""For each part of a model that is being trained as a copy: the guard, and the part's path and twin."""


class OriginalModelGuard:
    """Holds no reference that keeps the original, or its whole weights, alive."""

    def __init__(
        self, original: torch.nn.Module, copy: torch.nn.Module, trains: bool, graph: Graph, rank: int
    ) -> None:
        """Settings are rank 0's, which alone knows what the model reads."""
        self._trains, self._graph = trains, graph
        self._is_first = rank == 0
        self._loaded = ""
        pairs = [
            (path, part, twin)
            for (path, part), twin in zip(original.named_modules(), copy.modules(), strict=False)
        ]
        self._parts = [
            (path, weakref.ref(part), twin, _outline(part, trains), _outline(twin, trains))
            for path, part, twin in pairs
        ]
        self._settings: list[tuple[str, torch.nn.Module, str, Snapshot]] = []
        seen: set[int] = set()
        for path, part, twin in pairs:
            for name, value in _attributes(part):
                if not is_constant(type(value)) and id(value) not in seen:
                    seen.add(id(value))
                    snapshot = _data_in(path, name, value)
                    if not (snapshot.modules or snapshot.tensors):
                        self._settings.append((path, twin, name, snapshot))
            if trains:
                _notice_loading()
                _trained_copies.setdefault(part, weakref.WeakKeyDictionary())[self] = path, weakref.ref(twin)

    def is_changed(self, reads: Mapping[str, Reads], has_pieces: bool) -> bool:
        return any(self._changes(reads, has_pieces))

    def check(self, reads: Mapping[str, Reads], has_pieces: bool) -> None:
        """`reads` tell which settings matter, and which are the model's own to change."""
        for name in self._changes(reads, has_pieces):
            raise ShardingError(
                f"`{name}` of the original model was changed after it was split, and the split model is a "
                "copy. Make the change on the module that parallelize returned, or split the original again."
            )

    def _changes(self, reads: Mapping[str, Reads], has_pieces: bool) -> Iterator[str]:
        uses = _Uses(reads.values(), has_pieces or bool(self._graph.as_written), self._graph.written)
        yield from filter(None, [self._loaded])
        for path, reference, twin, before, twin_before in self._parts if self._is_first else ():
            if (part := reference()) is not None and (now := _outline(part, self._trains)) != before:
                twin_now = _outline(twin, self._trains)
                for name in sorted(now.keys() | before.keys()):
                    old, new = before.get(name, ABSENT), now.get(name, ABSENT)
                    # What was changed on both is no surprise. Objects differ between the two in any case.
                    own = twin_now.get(name, ABSENT)
                    is_on_both = (
                        own != twin_before.get(name, ABSENT) if isinstance(new, list) else is_equal(new, own)
                    )
                    is_news = not (is_equal(new, old) or is_on_both)
                    if is_news and uses.minds_attribute(part, full := _joined(path, name), old, new):
                        yield full
        for path, twin, name, snapshot in self._settings if self._is_first else ():
            if not snapshot.is_current() and uses.is_read(name):
                copied = _data_in(path, name, vars(twin).get(name)).probes.values()
                for change in snapshot.changes():
                    is_news = not is_equal(change.new, copied.get(change.path, ABSENT))
                    if is_news and uses.minds_setting(change):
                        yield change.path

    def _note_loading(self, path: str, twin: torch.nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        for name, own in torch_compat.parameter_table(twin).items():
            new = state.get(prefix + name)
            if own is not None and isinstance(new, torch.Tensor) and not (new in gathered or new.is_meta):
                shard = shard_in(own)
                is_alike = new.shape == (shard.shape if shard else own.shape)
                if is_alike and not torch.equal(
                    select(new, shard.selection if shard else {}).to(own), own.detach()
                ):
                    self._loaded = self._loaded or _joined(path, name)


class _Uses(NamedTuple):
    """What the model's code is known to read and to write."""

    reads: Collection[Reads]
    has_pieces: bool
    """It then writes more than its captures have shown."""
    written: frozenset[str]

    def is_read(self, name: object) -> bool:
        return any(name in each.names for each in self.reads)

    def is_assigned(self, path: str) -> bool:
        return path in self.written or any(f"self.{path}" in each.assigned for each in self.reads)

    def minds_attribute(self, part: torch.nn.Module, path: str, old: Any, new: Any) -> bool:
        name = path.rpartition(".")[2]
        if name in (
            *torch_compat.child_table(part),
            *torch_compat.parameter_table(part),
            "hooks",
            "training",
        ):
            return True
        if (
            name in torch_compat.buffer_table(part)
            and isinstance(old, list)
            and isinstance(new, list)
            and old[2:] != new[2:]
        ):
            return False  # the original was moved or cast
        is_number = isinstance(new, int | float | str)
        is_public = is_number and not name.startswith("_")
        if self.is_assigned(path) or not (is_public or self.is_read(name)):
            return False
        if self.has_pieces and not (is_number and any(each.names for each in self.reads)):
            return False
        return (is_public and not self.has_pieces) or name not in _assigned_by_methods(type(part))

    def minds_setting(self, change: Change) -> bool:
        """Of a change inside an object that a module holds, such as its config."""
        if self.is_assigned(change.path) or not (
            is_constant(type(change.new)) or type(change.new) in (list, tuple)
        ):
            return False
        if not isinstance(change.key, str):
            return not self.has_pieces
        is_cache = self.has_pieces and change.old is ABSENT
        return self.is_read(change.key) and change.key not in _SET_BY_SAVING and not is_cache


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".lstrip(".")


def _data_in(path: str, name: str, value: object) -> Snapshot:
    return Snapshot({_joined(path, name): value}, ends_at_modules=True)


def _attributes(part: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    return ((name, value) for name, value in vars(part).items() if name not in _TORCHS)


def _outline(part: torch.nn.Module, trains: bool) -> dict[str, Any]:
    """Settings by value; submodules, weights, other objects and the user's hooks by identity."""
    outline: dict[str, Any] = {
        name: value if is_constant(type(value)) and value == value else [id(value)]
        for name, value in vars(part).items()
        if name not in _TORCHS
    }
    outline |= {name: [id(child)] for name, child in torch_compat.child_table(part).items()}
    for name, tensor in torch_compat.parameter_table(part).items():
        if tensor is not None:
            outline[name] = [id(tensor), trains or torch_compat.version_of(tensor)]
    for name, buffer in torch_compat.buffer_table(part).items():
        if buffer is not None:
            version = trains or torch_compat.version_of(buffer)
            outline[name] = [id(buffer), version, buffer.dtype, buffer.device]
    own = torch_compat.hooks_of(part)
    hooks = own.in_forward + (own.in_backward if trains else [])
    outline["hooks"] = [id(each) for each in hooks if not is_installed(getattr(each, "__module__", ""))]
    return outline


def _assigned_by_methods(kind: type) -> frozenset[str]:
    members = (each for base in kind.__mro__ for name, each in vars(base).items() if name != "__init__")
    codes = [each.__code__ for each in members if isinstance(each, types.FunctionType)]
    return frozenset(
        name
        for code in codes
        for line in lines_of(code, code.co_firstlineno).values()
        for name in line.stores
    )


@functools.cache
def _notice_loading() -> None:
    """Nothing else tells `load_state_dict` from a step of training."""
    torch_compat.wrap_state_loading(_noticing)


def _noticing(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def noticed(module: torch.nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        for original, (path, twin) in list(_trained_copies.get(module, {}).items()):
            if copy := twin():
                original._note_loading(path, copy, state_dict, prefix)
        return load(module, state_dict, prefix, *args, **kwargs)

    return noticed
