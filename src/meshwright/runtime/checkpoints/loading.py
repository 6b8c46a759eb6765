"""Each rank reads its own parts out of the pieces that the saving ranks wrote."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import LoadError
from meshwright.runtime.checkpoints import index, plain, random_state
from meshwright.runtime.checkpoints.saving import names_in
from meshwright.runtime.engine import Engine
from meshwright.runtime.module import engine_of
from meshwright.runtime.safetensors_file import Stored, read_header
from meshwright.runtime.shards import selection
from meshwright.runtime.sources import Runs, Selection, Source
from meshwright.runtime.watch import named_weights
from meshwright.sharding.op import from_name


def load(
    folder: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    timeout: float = WAIT_SECONDS,
) -> Any:
    """Restores what `save` wrote, under any mesh and strategy, and returns its `extra`.

    Every rank calls this. Nothing changes unless all the files are whole and fit the model.
    """
    engine, root = engine_of(model), Path(folder).expanduser()
    world = engine.world
    world.attend("meshwright.load", timeout)
    saved = world.together(lambda: index.read(root))
    world.require_same("checkpoint", saved.shards)
    reader = world.together(lambda: _Reader(engine, root, saved))
    world.together(lambda: reader.require_fit(model, optimizer))

    def restore() -> None:
        with torch.no_grad():
            for name, tensor in named_weights(model).items():
                tensor.copy_(reader.own_part(f"weights/{name}", name))
        if optimizer is not None:
            optimizer.load_state_dict(reader.optimizer_state(optimizer, model))
        random_state.restore(world.device, plain.decode(saved.random[world.rank % len(saved.random)]))

    world.together(restore)
    return plain.decode(saved.extra)


class _Reader:
    def __init__(self, engine: Engine, root: Path, saved: index.Index) -> None:
        self._engine, self._root, self._saved = engine, root, saved
        self._headers: dict[str, dict[str, Stored]] = {}
        for number, (name, expected) in enumerate(saved.files.items()):
            path, is_mine = root / saved.shards / name, number % engine.world.size == engine.world.rank
            try:
                is_intact = path.stat().st_size == expected.size and (
                    not is_mine or index.describe(path) == expected
                )
            except OSError as error:
                raise LoadError(
                    f"The checkpoint's file {path} cannot be read: {error.strerror}. Copy it again."
                ) from None
            if not is_intact:
                raise LoadError(
                    f"The checkpoint's file {path} is damaged: its size or checksum is wrong. Copy it "
                    "again, or use an earlier checkpoint."
                )
            self._headers[name] = read_header(path)

    def require_fit(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        engine, saved = self._engine, self._saved
        shapes: dict[str, Any] = {name: tuple(each.shape) for name, each in named_weights(model).items()}
        shapes |= {value.name: value.shape for value in engine.searched.split_weights()}
        stored = {
            key.removeprefix("weights/"): each.shape
            for key, each in saved.tensors.items()
            if key.startswith("weights/")
        }
        for name in shapes | stored:
            if shapes.get(name) != stored.get(name):
                raise LoadError(
                    f"The checkpoint in {self._root} is of another model: {name} is "
                    f"{stored.get(name, 'absent')} there and {shapes.get(name, 'absent')} in this one."
                )
        if optimizer is None:
            return
        if saved.optimizer is None or saved.optimizer.kind != type(optimizer).__name__:
            raise LoadError(
                f"The checkpoint in {self._root} has "
                f"{saved.optimizer.kind if saved.optimizer else 'no optimizer'}, not "
                f"{type(optimizer).__name__}. To load only the weights, leave the optimizer out."
            )
        groups = [sorted(group["params"]) for group in plain.decode(saved.optimizer.groups)]
        if groups != list(map(sorted, names_in(optimizer, model))):
            raise LoadError(
                f"The optimizer in {self._root} has other groups of parameters than this one. Build it as it "
                "was built, or leave it out."
            )

    def optimizer_state(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> dict[str, Any]:
        assert self._saved.optimizer is not None
        names, rest = names_in(optimizer, model), self._saved.optimizer.state
        state = {name: {key: plain.decode(each) for key, each in own.items()} for name, own in rest.items()}
        for key in self._saved.tensors:
            kind, _, tail = key.partition("/")
            if kind == "optimizer":
                name, _, member = tail.rpartition("/")
                state[name][member] = self.own_part(key, name)
        groups = plain.decode(self._saved.optimizer.groups)
        return {"state": state, "param_groups": [{**g, "params": own} for g, own in zip(groups, names)]}

    def own_part(self, key: str, name: str) -> torch.Tensor:
        """Of a tensor that is laid out as the weight `name` is."""
        entry, engine = self._saved.tensors[key], self._engine
        pieces = [(piece.runs, self._headers[piece.file][key]) for piece in entry.pieces]
        wanted = selection(engine.layout_of(name), engine.mesh, engine.world.rank)
        return _Pieces(entry.shape, from_name(entry.dtype), pieces).read(wanted)


@dataclasses.dataclass
class _Pieces(Source):
    """A tensor as the saving ranks left it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: Sequence[tuple[Selection, Stored]]

    def read(self, selection: Selection) -> torch.Tensor:
        result = torch.empty(self.shape_of(selection), dtype=self.dtype, device="cpu")
        whole = [[(0, size)] for size in self.shape]
        for held, stored in self.pieces:
            # A dtype that safetensors lacks is stored as flat bytes.
            source = dataclasses.replace(stored, shape=tuple(self.shape_of(held)), dtype=self.dtype)
            dims = sorted({*selection, *held})
            overlaps = [_overlaps(held.get(dim, whole[dim]), selection.get(dim, whole[dim])) for dim in dims]
            for block in itertools.product(*overlaps):
                target = result
                for dim, (_, start, length) in zip(dims, block):
                    target = target.narrow(dim, start, length)
                target.copy_(source.read({dim: [(start, n)] for dim, (start, _, n) in zip(dims, block)}))
        return result


def _overlaps(held: Runs, wanted: Runs) -> Iterator[tuple[int, int, int]]:
    """Each stretch that both have: where it starts within the one and within the other, and its length."""
    for (a, a_length), a_offset in zip(held, itertools.accumulate((n for _, n in held), initial=0)):
        for (b, b_length), b_offset in zip(wanted, itertools.accumulate((n for _, n in wanted), initial=0)):
            start, end = max(a, b), min(a + a_length, b + b_length)
            if start < end:
                yield a_offset + start - a, b_offset + start - b, end - start
