"""Keeps the plan, and the ranks' copies of whole weights, true to a split model that is being changed."""

from __future__ import annotations

import weakref
import zlib

import msgspec
import torch

from meshwright import torch_compat
from meshwright.capture.graph import bytes_of
from meshwright.distributed.world import World
from meshwright.errors import RankError, ShardingError
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.quantization.weight import QuantizedWeight
from meshwright.runtime.shard_tensor import mark
from meshwright.sharding.layout import replicated
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.op import Value, name_of
from meshwright.weights.names import named_weights
from meshwright.weights.shard import Shard, shard_in
from meshwright.weights.sources import select

_SAMPLED_ELEMENTS = 256
_all: weakref.WeakSet[WeightSync] = weakref.WeakSet()


class WeightSync:
    def __init__(self, module: torch.nn.Module, world: World) -> None:
        self._module, self._world = module, world
        self._versions: list[int] = []
        self._is_first = True
        self._calls_touched = 0
        self._note()
        _all.add(self)

    def is_touched(self) -> bool:
        """Whether a whole parameter may have been written to, other than by an optimizer or at every call."""
        is_new = self._versions != self._read_versions()
        self._calls_touched = self._calls_touched + 1 if is_new else 0
        if self._calls_touched > 1:
            self._versions = self._read_versions()
        return self._is_first or self._calls_touched == 1

    def mark_replacements(self, is_whole: bool = False) -> None:
        """A tensor that was put in a shard's place is one too. If it `is_whole`, its part is taken."""
        for owner, table, key, shard in self._places:
            new = dict.get(getattr(owner, table), key)
            if new is None or shard_in(new):
                continue
            if is_whole and new.shape == shard.shape:
                own = select(new, shard.selection)
                is_parameter = isinstance(new, torch.nn.Parameter)
                new = getattr(owner, table)[key] = (
                    torch.nn.Parameter(own, new.requires_grad) if is_parameter else own
                )
            if new.shape != shard.local_shape:
                raise _replaced(shard)
            mark(new, shard)

    def check(self) -> None:
        """Fails on this rank alone."""
        self.mark_replacements()
        for tensor in named_weights(self._module).values():
            if (shard := shard_in(tensor)) and tensor.shape != shard.local_shape:
                raise _replaced(shard)

    def agree(self) -> None:
        """Gives every rank rank 0's values of the whole weights, such as those of a new head."""
        world, known = self._world, dict(zip(map(id, self._whole), self._versions, strict=True))
        whole = {name: each for name, each in named_weights(self._module).items() if not shard_in(each)}
        new = [each for each in whole.values() if self._seen.get(id(each)) is not each]
        for tensor in new:
            if tensor.device != world.device and tensor.is_cpu and tensor.is_leaf:
                tensor.data = tensor.data.to(world.device)
        suspects = {id(each) for each in new} | {
            id(e) for e in self._whole if known[id(e)] != torch_compat.version_of(e)
        }
        digests = {
            name: _digest(each, id(each) in suspects)
            for name, each in whole.items()
            if world.size > 1 and (self._is_first or id(each) in suspects)
        }
        shapes = zlib.crc32(repr([(name, each.shape, each.dtype) for name, each in whole.items()]).encode())
        encoded = world.exchange(msgspec.msgpack.encode((shapes, digests)))
        reports = [msgspec.msgpack.decode(each) for each in encoded]
        if differing := [rank for rank, each in enumerate(reports) if each[0] != reports[0][0]]:
            raise RankError(
                f"Rank {differing[0]} has changed the model otherwise than rank 0. Make them the same."
            )
        for name, tensor in whole.items():
            if len({own.get(name) for _, own in reports}) > 1:
                tensor.data.copy_(world.from_first_rank(tensor))
        self._is_first = False
        self._note()

    def _note(self) -> None:
        weights = named_weights(self._module).values()
        self._seen = {id(each): each for each in weights if not shard_in(each)}
        self._whole = [each for each in self._seen.values() if isinstance(each, torch.nn.Parameter)]
        self._versions = self._read_versions()
        self._places = [
            (part, table, key, shard)
            for part in self._module.modules()
            for table in torch_compat.WEIGHT_TABLES
            for key, each in getattr(part, table).items()
            if (shard := shard_in(each))
        ]

    def _read_versions(self) -> list[int]:
        return list(map(torch_compat.version_of, self._whole))


def is_kept_in_sync(tensor: torch.Tensor) -> bool:
    """Whether it is a weight of a split model that every rank holds whole."""
    return any(id(tensor) in each._seen for each in _all)


def note_step() -> None:
    """An optimizer changes all copies alike."""
    for each in list(_all):
        each._versions = each._read_versions()


def rebased(searched: PlacedGraph, module: torch.nn.Module, mesh: Mesh) -> PlacedGraph:
    """With the weights that the module has now, under their present names and in their present layouts."""
    sources, values = dict(searched.sources), []
    for named in (module.named_parameters(), module.named_buffers()):
        own = []
        for name, tensor in named:
            shard = shard_in(tensor)
            sources[name] = shard.layout if shard else replicated(mesh)
            own.append(Value(name, shard.shape if shard else tuple(tensor.shape), name_of(tensor.dtype)))
        values.append(tuple(own))
    before = [(value.name, value.shape) for value in searched.graph.weights]
    if sources == searched.sources and before == [(each.name, each.shape) for own in values for each in own]:
        return searched
    graph = msgspec.structs.replace(searched.graph, parameters=values[0], buffers=values[1])
    return searched.replace(graph=graph, sources=sources)


def _digest(tensor: torch.Tensor, is_complete: bool) -> int:
    tensor = tensor.packed.scales if isinstance(tensor, QuantizedWeight) else tensor
    flat = tensor.detach().to_dense().reshape(-1)
    return zlib.crc32(bytes_of(flat if is_complete else flat[:: len(flat) // _SAMPLED_ELEMENTS | 1]))


def _replaced(shard: Shard) -> ShardingError:
    return ShardingError(
        f"{shard.name} was moved, removed or replaced after it was split: this rank's part has shape "
        f"{list(shard.local_shape)}. Replace its whole layer, or change the model first and then split it."
    )
