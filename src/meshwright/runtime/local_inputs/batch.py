"""`inputs="local"`: each rank passes its part of the batch, and gets its part of the outputs.

The parts are joined before the call. Inputs are small beside activations, and the step is then the one that
whole inputs would give, however the rows were dealt.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import torch

from meshwright.backends.registry import backend_for
from meshwright.capture.call import batched
from meshwright.capture.pytree import Builder, Flattener
from meshwright.distributed.world import World
from meshwright.errors import RankError
from meshwright.lowering.autograd_collectives import DifferentiableGroup
from meshwright.sharding.mesh import Mesh
from meshwright.torch_compat import tree_map_only

Call = tuple[Sequence[Any], Mapping[str, Any]]


def shard_of(mesh: Mesh, axes: Sequence[int], rank: int) -> tuple[int, int]:
    """Which part of the batch a rank passes, and of how many."""
    at, index = mesh.coordinates(rank), 0
    for axis in axes:
        index = index * mesh.shape[axis] + at[axis]
    return index, math.prod(mesh.shape[axis] for axis in axes)


class LocalBatch:
    def __init__(self, world: World, mesh: Mesh, axes: Sequence[int], call: Call) -> None:
        self.index, count = shard_of(mesh, axes, world.rank)
        self._device, self._flat = world.device, Flattener()
        # One tensor that is passed twice, as ids and as labels, may need two kinds of padding.
        args, kwargs = tree_map_only(torch.Tensor, torch.ops.aten.alias, (list(call[0]), dict(call[1])))
        self._tree = self._flat.describe([args, dict(sorted(kwargs.items()))])
        reports, on_host = self._exchange(world)
        shapes: dict[int, list[tuple[list[int], bool]]] = {}
        for rank, report in enumerate(reports):
            if report != shapes.setdefault(shard_of(mesh, axes, rank)[0], report):
                raise RankError(
                    f"Rank {rank} passed other inputs than a rank with the same part of the batch. Choose "
                    "each rank's data by meshwright.data_shard(model)."
                )
        self.shapes = {
            leaf: [shapes[index][leaf][0] for index in range(count)]
            for leaf in range(len(self._flat.leaves))
            if all(report[leaf][1] for report in reports)
        }
        """Of each batched tensor, by part."""
        self.rows = [shape[0] for shape in next(iter(self.shapes.values()), [[0]] * count)]
        self.tensors = list(self._flat.leaves)
        groups, at = world.groups(mesh), mesh.coordinates(world.rank)
        grid = np.reshape(self.rows, [mesh.shape[axis] for axis in axes])
        to_device = backend_for(world.device).transfers.to_device
        for leaf in self.shapes:
            if leaf in on_host:
                self.tensors[leaf] = self._joined_on_host(leaf, world, mesh, axes)
                continue
            tensor = self._padded(to_device(self.tensors[leaf], world.device), self.largest(leaf))
            for depth, axis in reversed(list(enumerate(axes))):
                rows = grid[tuple(at[each] for each in axes[:depth])].reshape(mesh.shape[axis], -1).sum(1)
                tensor = DifferentiableGroup(groups[axis]).gather(tensor, (0, 1, (1,), rows.tolist()))
            self.tensors[leaf] = tensor

    def call(self, tensors: Sequence[torch.Tensor] | None = None) -> Call:
        """The whole call, or the same with other tensors."""
        builder = Builder(tensors or self.tensors, [], self._device, originals=self._flat.objects)
        args, kwargs = builder.build(self._tree)
        return args, kwargs

    def largest(self, leaf: int) -> list[int]:
        """The sizes, but for the rows, to which the parts of a tensor are padded."""
        shapes = [shape for shape in self.shapes[leaf] if shape[0]] or self.shapes[leaf]
        return [max(sizes) for sizes in zip(*shapes, strict=False)][1:]

    def rows_of(self, index: int) -> slice:
        return slice(sum(self.rows[:index]), sum(self.rows[: index + 1]))

    def is_repeated(self, leaf: int) -> bool:
        """Whether every rank passed the same tensor."""
        first, *others = (self.tensors[leaf][self.rows_of(index)] for index in range(len(self.rows)))
        return all(torch.equal(first, each) for each in others)

    def _joined_on_host(self, leaf: int, world: World, mesh: Mesh, axes: Sequence[int]) -> torch.Tensor:
        """Ids and masks that are on the host stay there, where reading them costs the device nothing."""
        parts = [shard_of(mesh, axes, rank)[0] for rank in range(world.size)]
        own = self._padded(self.tensors[leaf], self.largest(leaf)).contiguous()
        pieces = world.control.all_gather(own, 0, [self.rows[part] for part in parts])
        at = mesh.coordinates(world.rank)
        peers = [
            rank
            for rank in range(world.size)
            if all(axis in axes or index == at[axis] for axis, index in enumerate(mesh.coordinates(rank)))
        ]
        return torch.cat([pieces[rank] for rank in sorted(peers, key=parts.__getitem__)])

    def _exchange(self, world: World) -> tuple[list[list[tuple[list[int], bool]]], set[int]]:
        """Each rank's shapes, and the whole-number tensors that no rank has put on its device."""
        leaves = self._flat.leaves
        on_host = [
            leaf
            for leaf, each in enumerate(leaves)
            if each.is_cpu
            and each.device != world.device
            and not (each.is_floating_point() or each.is_complex())
        ]
        kind = zlib.crc32(repr((self._tree, [(each.dtype, each.ndim) for each in leaves])).encode())
        own = (kind, [(list(tensor.shape), flag) for tensor, flag in batched(leaves)], on_host)
        world.sync_call("a model with local inputs", may_wait=False)
        reports = [
            msgspec.msgpack.decode(data, type=tuple[int, list[tuple[list[int], bool]], set[int]])
            for data in world.exchange(msgspec.msgpack.encode(own))
        ]
        for rank, (digest, *_) in enumerate(reports):
            if digest != reports[0][0]:
                raise RankError(
                    f"Rank {rank} passed other inputs than rank 0: other arguments, dtypes or plain values. "
                    "With inputs='local' only the tensors' sizes and contents may differ."
                )
        return [shapes for _, shapes, _ in reports], set.intersection(*(own for *_, own in reports))

    @staticmethod
    def _padded(tensor: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        if not len(tensor):
            return tensor.reshape(0, *sizes)
        extra = [
            n for have, want in zip(tensor.shape[:0:-1], sizes[::-1], strict=False) for n in (0, want - have)
        ]
        return torch.constant_pad_nd(tensor, extra) if any(extra) else tensor
