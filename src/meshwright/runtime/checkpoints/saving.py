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
from meshwright.runtime.checkpoints import index, plain, random_state
from meshwright.runtime.engine import Engine
from meshwright.runtime.module import engine_of
from meshwright.runtime.shards import is_first_holder, selection
from meshwright.runtime.watch import named_weights
from meshwright.sharding.op import name_of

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
    world.attend("meshwright.save", timeout)
    own, tensors = world.together(lambda: _own_part(engine, model, optimizer, extra))
    world.require_same("optimizer", (type(optimizer).__name__, optimizer and names_in(optimizer, model)))

    def begin() -> bytes:
        with _writing(root):
            (root / (name := f"shards-{os.urandom(8).hex()}")).mkdir(parents=True)
        return name.encode()

    shards = root / world.share(begin).decode()
    try:
        world.together(lambda: _require_visible(shards, world.rank))
        files = world.together(lambda: _write(shards / _file_name(world.rank), tensors))
        parts = world.exchange(
            msgspec.json.encode(msgspec.structs.replace(own, shards=shards.name, files=files))
        )
        world.share(lambda: _commit(shards, [msgspec.json.decode(each, type=index.Index) for each in parts]))
    except LoadError:  # any other error may have come after the index was replaced
        if world.rank == 0:
            shutil.rmtree(shards, ignore_errors=True)
        raise


def names_in(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[list[str]]:
    """The names of its parameters, by group."""
    names = {id(each): name for name, each in model.named_parameters()}
    if not all(id(each) in names for group in optimizer.param_groups for each in group["params"]):
        raise LoadError(
            "The optimizer holds a parameter that is not the split model's. Build it from model.parameters() "
            "after parallelize, and keep the state of any other in extra=."
        )
    return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]


def _own_part(
    engine: Engine, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, extra: Any
) -> tuple[index.Index, dict[str, torch.Tensor]]:
    """The index of this rank's share alone, and the tensors that it has to write."""
    rank, weights = engine.world.rank, named_weights(model)
    shapes: dict[str, Any] = {value.name: value.shape for value in engine.searched.graph.weights}
    at = engine.mesh.coordinates(rank)
    own = {name: each for name, each in weights.items() if is_first_holder(engine.layout_of(name), at)}
    entries, tensors = {}, {}

    def add(key: str, name: str, tensor: torch.Tensor) -> None:
        runs = {dim: list(each) for dim, each in selection(engine.layout_of(name), engine.mesh, rank).items()}
        pieces = [index.Piece(_file_name(rank), runs)] if tensor.numel() else []
        entries[key] = index.Entry(
            shapes[name] if runs else tuple(tensor.shape), name_of(tensor.dtype), pieces
        )
        tensors.update({key: tensor.detach()} if pieces else {})

    for name, tensor in own.items():
        add(f"weights/{name}", name, tensor)
    saved = None
    if optimizer is not None:
        names = names_in(optimizer, model)
        groups = [{**group, "params": each} for group, each in zip(optimizer.param_groups, names)]
        saved = index.Optimizer(type(optimizer).__name__, plain.encode(groups, "optimizer.param_groups"), {})
        for name, parameter in own.items():
            for key, value in optimizer.state.get(parameter, {}).items():
                rest = saved.state.setdefault(name, {})
                if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                    add(f"optimizer/{name}/{key}", name, value.to_dense())
                else:
                    rest[key] = plain.encode(value, f"The optimizer's {key!r} of {name}")
    random = plain.encode(random_state.current(engine.world.device), "The random state")
    return index.Index("", {}, entries, saved, [random], plain.encode(extra, "extra")), tensors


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
