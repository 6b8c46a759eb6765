"""Each rank reads its own parts out of the pieces that the saving ranks wrote."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import LoadError
from meshwright.runtime.engine import Engine
from meshwright.runtime.module import engine_of
from meshwright.sharding.op import from_name
from meshwright.training.checkpoints import index, optimizer_state, random_state, shard_state, typed_json
from meshwright.weights.names import changeable_weights, named_weights
from meshwright.weights.safetensors_file import Stored, read_header
from meshwright.weights.shard import selection
from meshwright.weights.sources import Runs, Selection, Source

_WEIGHTS_ONLY = "To load only the weights, leave the optimizer out."


def load(
    folder: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    timeout: float = WAIT_SECONDS,
) -> Any:
    """Restores what `save` wrote, under any mesh and strategy, and returns its `extra`.

    Every rank calls this. Nothing changes unless all the files are whole and fit the model. Optimizer state
    that is not elementwise, such as an 8-bit optimizer's, fits only the shards that it was saved from.
    """
    engine, root = engine_of(model), Path(folder).expanduser()
    world = engine.world
    world.require_all_ranks("meshwright.load", timeout)
    engine.follow_changes()
    saved = world.run_on_all(lambda: index.read(root))
    world.require_same("checkpoint", saved.shards)
    reader = world.run_on_all(lambda: _Reader(engine, root, saved))
    world.run_on_all(lambda: reader.require_fit(model, optimizer))
    restore_optimizer = world.run_on_all(
        lambda: reader.read_optimizer(optimizer, model) if optimizer else None
    )

    def restore() -> None:
        with torch.no_grad():
            for name, tensor in changeable_weights(model).items():
                tensor.copy_(reader.own_part(f"weights/{name}", name))
        if restore_optimizer is not None:
            restore_optimizer()
        random_state.restore(world.device, typed_json.decode(saved.random[world.rank % len(saved.random)]))

    world.run_on_all(restore)
    return typed_json.decode(saved.extra)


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
        engine, saved, weights = self._engine, self._saved, named_weights(model)
        shapes: dict[str, Any] = {name: tuple(each.shape) for name, each in changeable_weights(model).items()}
        shapes |= {each.name: each.shape for each in engine.searched.split_weights() if each.name in shapes}
        stored = {
            key.removeprefix("weights/"): each.shape
            for key, each in saved.tensors.items()
            if key.startswith("weights/")
        }
        for name in shapes | stored:
            lacking = "absent or quantized" if name in weights else "absent"
            if shapes.get(name) != stored.get(name):
                raise LoadError(
                    f"The checkpoint in {self._root} is of another model: {name} is "
                    f"{stored.get(name, lacking)} there and {shapes.get(name, lacking)} in this one."
                )
        if optimizer is None:
            return
        kind = saved.optimizer.kind.removesuffix(index.BY_SHARD) if saved.optimizer else "no optimizer"
        if saved.optimizer is None or kind != type(optimizer).__name__:
            raise LoadError(
                f"The checkpoint in {self._root} has {kind}, not {type(optimizer).__name__}. {_WEIGHTS_ONLY}"
            )
        groups = [sorted(group["params"]) for group in typed_json.decode(saved.optimizer.groups)]
        if groups != list(map(sorted, optimizer_state.names_in(optimizer, model))):
            raise LoadError(
                f"The optimizer in {self._root} has other groups of parameters than this one. Build it as it "
                "was built, or leave it out."
            )

    def read_optimizer(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> Callable[[], None]:
        """Whatever can be refused is refused here. The result then changes the optimizer."""
        saved, tensors, weights = self._saved.optimizer, self._saved.tensors, named_weights(model)
        assert saved is not None
        as_saved = self._general_state(saved.general)
        for name, states in saved.by_shard.items():
            as_saved[weights[name]] = self._state_of_shard(name, states, weights[name])
        movable = {
            name: {key: typed_json.decode(each) for key, each in own.items()}
            for name, own in saved.state.items()
        }
        for name, state in movable.items():
            # Older checkpoints have such state here, and only that of the first shard.
            if optimizer_state.holds_arrays(state) and weights[name].numel():
                if len(pieces := tensors[f"weights/{name}"].pieces) > 1:
                    raise LoadError(
                        f"The checkpoint in {self._root} has the optimizer's state of {name} for only one of "
                        f"its {len(pieces)} shards, as an older Meshwright saved it. {_WEIGHTS_ONLY}"
                    )
                if not self._is_own(name, pieces[0]):
                    raise self._cannot_move(name)
        for key in tensors:
            kind, _, tail = key.partition("/")
            if kind == "optimizer":
                name, _, member = tail.rpartition("/")
                movable[name][member] = self.own_part(key, name)
        names = optimizer_state.names_in(optimizer, model)
        groups = [
            {**group, "params": own}
            for group, own in zip(typed_json.decode(saved.groups), names, strict=False)
        ]
        parameters = {name: (weights[name], from_name(tensors[f"weights/{name}"].dtype)) for name in movable}
        return partial(optimizer_state.restore, optimizer, groups, movable, as_saved, parameters)

    def _general_state(self, by_rank: list[Any]) -> Any:
        world = self._engine.world
        if len(by_rank) != world.size and any(each != by_rank[0] for each in by_rank):
            raise LoadError(
                f"The optimizer in {self._root} has other state on each of {len(by_rank)} ranks. Resume on "
                f"that many. {_WEIGHTS_ONLY}"
            )
        return typed_json.decode(by_rank[world.rank % len(by_rank)]) if by_rank else {}

    def _state_of_shard(self, name: str, states: list[index.ShardState], parameter: torch.Tensor) -> Any:
        for each in states:
            if self._is_own(name, each.piece):
                return shard_state.decode(
                    each.state, parameter.device, self._headers.get(each.piece.file, {})
                )
        if parameter.numel():
            raise self._cannot_move(name)
        return {}

    def _is_own(self, name: str, piece: index.Piece) -> bool:
        """Whether this rank holds just that piece of the weight, with its elements in the same order."""
        engine, shape = self._engine, self._saved.tensors[f"weights/{name}"].shape
        wanted = selection(engine.layout_of(name), engine.mesh, engine.world.rank)
        return all(
            _joined(piece.runs.get(dim, [(0, size)])) == _joined(wanted.get(dim, [(0, size)]))
            for dim, size in enumerate(shape)
        )

    def _cannot_move(self, name: str) -> LoadError:
        return LoadError(
            f"The optimizer's state of {name} in {self._root} is not one plain value for each element, so it "
            f"fits only the shards that it was saved from, and this plan splits {name} otherwise. Resume "
            f"under the plan that saved it, on {len(self._saved.random)} rank(s). {_WEIGHTS_ONLY}"
        )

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
                for dim, (_, start, length) in zip(dims, block, strict=True):
                    target = target.narrow(dim, start, length)
                target.copy_(
                    source.read({dim: [(start, n)] for dim, (start, _, n) in zip(dims, block, strict=True)})
                )
        return result


def _joined(runs: Runs) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, length in runs:
        if joined and sum(joined[-1]) == start:
            joined[-1] = (joined[-1][0], joined[-1][1] + length)
        elif length:
            joined.append((start, length))
    return joined


def _overlaps(held: Runs, wanted: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run that both have: where it starts within the one and within the other, and its length."""
    for (a, a_length), a_offset in zip(
        held, itertools.accumulate((n for _, n in held), initial=0), strict=False
    ):
        for (b, b_length), b_offset in zip(
            wanted, itertools.accumulate((n for _, n in wanted), initial=0), strict=False
        ):
            start, end = max(a, b), min(a + a_length, b + b_length)
            if start < end:
                yield a_offset + start - a, b_offset + start - b, end - start
