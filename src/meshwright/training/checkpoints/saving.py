"""Each rank writes its shards into a new folder, and rank 0 then replaces the index to point at it."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import LoadError
from meshwright.runtime.engine import Engine
from meshwright.runtime.guards.optimizers import end_failed_steps
from meshwright.runtime.module import engine_of
from meshwright.runtime.state_dict import is_first_holder
from meshwright.sharding.op import name_of
from meshwright.training.checkpoints import index, optimizer_state, random_state, shard_state, typed_json
from meshwright.weights.names import changeable_weights
from meshwright.weights.shard import selection

_VISIBLE_SECONDS = 5.0
"""A network file system may take a moment to show what another host made."""
_STORED_AS_THEY_ARE = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "bool")


def save(
    folder: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Any = None,
    *,
    timeout: float = WAIT_SECONDS,
) -> None:
    """Writes weights, buffers, the optimizer, the random state and rank 0's `extra`, which is plain data.

    Every rank calls this within `timeout` seconds, with a folder that all share. A checkpoint that is there
    already stays whole until the new one is.
    """
    engine, root = engine_of(model), Path(folder).expanduser()
    world = engine.world
    world.require_all_ranks("meshwright.save", timeout)
    end_failed_steps()
    engine.follow_changes()
    names = world.run_on_all(lambda: optimizer_state.names_in(optimizer, model) if optimizer else None)
    world.require_same("optimizer", (type(optimizer).__name__, names))
    at = engine.mesh.coordinates(world.rank)
    weights = changeable_weights(model)
    held = {n: each for n, each in weights.items() if is_first_holder(engine.layout_of(n), at)}
    tied = optimizer_state.tied_to_shards(world, optimizer, held) if optimizer else set()
    part = _Part(engine, held)
    saved = world.run_on_all(lambda: part.add_optimizer(optimizer, model, tied)) if optimizer else None
    own = world.run_on_all(lambda: part.describe(saved, extra))

    def begin() -> bytes:
        with _writing(root):
            (root / (name := f"shards-{os.urandom(8).hex()}")).mkdir(parents=True)
        return name.encode()

    shards = root / world.run_on_rank_zero(begin).decode()
    try:
        world.run_on_all(lambda: _require_visible(shards, world.rank))
        files = world.run_on_all(lambda: _write(shards / _file_name(world.rank), part.tensors))
        parts = world.exchange(
            msgspec.json.encode(msgspec.structs.replace(own, shards=shards.name, files=files))
        )
        world.run_on_rank_zero(
            lambda: _commit(shards, [msgspec.json.decode(each, type=index.Index) for each in parts])
        )
    except LoadError:  # any other error may have come after the index was replaced
        if world.rank == 0:
            shutil.rmtree(shards, ignore_errors=True)
        raise


class _Part:
    """One rank's share of a checkpoint: the shards that it is the first to hold, and their state."""

    def __init__(self, engine: Engine, held: dict[str, torch.Tensor]) -> None:
        self._engine, self._held = engine, held
        self._shapes: dict[str, Any] = {value.name: value.shape for value in engine.searched.graph.weights}
        self._entries: dict[str, index.Entry] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        """What it has to write."""

    def describe(self, optimizer: index.Optimizer | None, extra: Any) -> index.Index:
        for name, tensor in self._held.items():
            self._add(f"weights/{name}", name, tensor)
        random = typed_json.encode(random_state.current(self._engine.world.device), "The random state")
        return index.Index("", {}, self._entries, optimizer, [random], typed_json.encode(extra, "extra"))

    def add_optimizer(
        self, optimizer: torch.optim.Optimizer, model: torch.nn.Module, tied: set[str]
    ) -> index.Optimizer:
        names = optimizer_state.names_in(optimizer, model)
        groups = [
            {**group, "params": each} for group, each in zip(optimizer.param_groups, names, strict=True)
        ]
        general = {key: each for key, each in optimizer.state.items() if not isinstance(key, torch.Tensor)}
        saved = index.Optimizer(
            type(optimizer).__name__ + index.BY_SHARD * bool(tied),
            typed_json.encode(groups, "optimizer.param_groups"),
            {},
            general=[typed_json.encode(general, "optimizer.state")],
        )
        for name, parameter in self._held.items():
            state = optimizer.state.get(parameter, {})
            if name in tied:
                encoded = shard_state.encode(state, name, parameter.device, self.tensors)
                saved.by_shard[name] = [index.ShardState(self._piece(name), encoded)]
            elif state and (parameter.numel() or not self._piece(name).runs):
                rest = saved.state[name] = {}
                for key, value in state.items():
                    if optimizer_state.is_elementwise(value, parameter):
                        self._add(f"optimizer/{name}/{key}", name, value)
                    else:
                        rest[key] = typed_json.encode(value, f"optimizer.state[{name}][{key!r}]")
        return saved

    def _piece(self, name: str) -> index.Piece:
        engine, rank = self._engine, self._engine.world.rank
        runs = selection(engine.layout_of(name), engine.mesh, rank)
        return index.Piece(_file_name(rank), {dim: list(each) for dim, each in runs.items()})

    def _add(self, key: str, name: str, tensor: torch.Tensor) -> None:
        piece = self._piece(name)
        shape = self._shapes[name] if piece.runs else tuple(tensor.shape)
        self._entries[key] = index.Entry(shape, name_of(tensor.dtype), [piece] if tensor.numel() else [])
        if tensor.numel():
            self.tensors[key] = shard_state.values_of(tensor)


def _file_name(rank: int) -> str:
    return f"rank-{rank}.safetensors"


def _require_visible(shards: Path, rank: int) -> None:
    deadline = time.monotonic() + _VISIBLE_SECONDS
    while not shards.is_dir():
        if time.monotonic() > deadline:
            raise LoadError(
                f"Rank {rank} does not see what rank 0 wrote to {shards.parent}, so the ranks do not share "
                "that folder. Give all the same path, on a file system that all hosts mount."
            )
        time.sleep(0.1)


def _write(path: Path, tensors: dict[str, torch.Tensor]) -> dict[str, index.File]:
    if not tensors:
        return {}
    memories: set[int] = set()
    for key, tensor in tensors.items():
        # safetensors refuses tensors that share memory.
        is_shared = tensor.untyped_storage().data_ptr() in memories
        memories.add(tensor.untyped_storage().data_ptr())
        tensor = tensor.to("cpu", copy=is_shared).contiguous()
        tensors[key] = (
            tensor if name_of(tensor.dtype) in _STORED_AS_THEY_ARE else tensor.view(-1).view(torch.uint8)
        )
    with _writing(path):
        safetensors.torch.save_file(tensors, path)
        _sync(path)
        return {path.name: index.describe(path)}


def _commit(shards: Path, parts: list[index.Index]) -> bytes:
    whole = parts[0]
    for part in parts[1:]:
        whole.files.update(part.files)
        whole.random.extend(part.random)
        for key, entry in part.tensors.items():
            whole.tensors.setdefault(key, msgspec.structs.replace(entry, pieces=[])).pieces.extend(
                entry.pieces
            )
        if whole.optimizer and part.optimizer:
            whole.optimizer.state.update(part.optimizer.state | whole.optimizer.state)
            whole.optimizer.general.extend(part.optimizer.general)
            for name, states in part.optimizer.by_shard.items():
                whole.optimizer.by_shard.setdefault(name, []).extend(states)
    with _writing(shards):
        _sync(shards)
    index.write(shards.parent, whole)
    with contextlib.suppress(OSError):
        _sync(shards.parent)
        for old in shards.parent.iterdir():
            if index.SHARDS.fullmatch(old.name) and old != shards:
                shutil.rmtree(old, ignore_errors=True)
    return b""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, safetensors.SafetensorError) as error:
        raise LoadError(
            f"{path} cannot be written ({getattr(error, 'strerror', None) or error}). Any earlier checkpoint "
            "there is whole. Free some space, or choose another folder."
        ) from None
