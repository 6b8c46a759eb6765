"""Collectives through the device's `torch.distributed` backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from meshwright.lowering.group import Deal, Group, Parcel, extents, flatten, join, part, unflatten
from meshwright.sharding.op import name_of


class BackendGroup(Group):
    def __init__(
        self, process_group: Any, ranks: Sequence[int], dtypes: Collection[str] | None = None
    ) -> None:
        """A backend that can only sum some `dtypes`, as HCCL, is also given only parts of equal size."""
        self.size, self.index = len(ranks), ranks.index(dist.get_rank())
        self._group, self._ranks, self._dtypes = process_group, ranks, dtypes
        self.is_capturable = dist.get_backend(process_group) in ("nccl", "hccl")
        # A process group numbers its members in ascending order, whatever the mesh's order is.
        self._positions = [sorted(ranks).index(rank) for rank in ranks]

    def all_reduce(self, tensor: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        if self._dtypes is not None and name_of(tensor.dtype) not in self._dtypes:
            return self.start_sums([tensor])()[0]
        total = tensor.contiguous() if overwrite else tensor.clone(memory_format=torch.contiguous_format)
        if total.numel():
            dist.all_reduce(total, group=self._group)
        return total

    def start_sums(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        total, shapes = flatten(tensors), [tensor.shape for tensor in tensors]
        work = None
        if self._dtypes is not None and name_of(total.dtype) not in self._dtypes:
            terms = self.all_gather(total.unsqueeze(0), 0, [1] * self.size)
            total = torch.cat(terms).sum(0, dtype=total.dtype)
        else:
            total = total.clone(memory_format=torch.contiguous_format) if len(tensors) == 1 else total
            work = dist.all_reduce(total, group=self._group, async_op=True) if total.numel() else None

        def finish() -> list[torch.Tensor]:
            if work is not None:
                work.wait()
            return unflatten(total, shapes)

        return finish

    def all_gather(self, tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        # Not every backend gathers unequal shards or knows every dtype, so these travel padded, as bytes.
        shape = [*tensor.shape[:dim], max(sizes), *tensor.shape[dim + 1 :]]
        received = tensor.new_empty([self.size, *shape])
        if received.numel():
            sent = tensor.new_empty(shape)
            sent.narrow(dim, 0, sizes[self.index]).copy_(tensor)
            slots = received.view(self.size, -1).view(torch.uint8).unbind()
            dist.all_gather(list(slots), sent.view(-1).view(torch.uint8), group=self._group)
        return [received[position].narrow(dim, 0, size) for position, size in zip(self._positions, sizes)]

    def reduce_scatter(self, tensor: torch.Tensor, deal: Deal) -> torch.Tensor:
        return self.start_reduce_scatter(tensor, deal)()

    def start_reduce_scatter(self, tensor: torch.Tensor, deal: Deal) -> Callable[[], torch.Tensor]:
        parts, dtype = [part(tensor, deal, index) for index in range(self.size)], tensor.dtype
        terms = self._start_swap(parts, [parts[self.index].shape] * self.size, max(map(torch.numel, parts)))
        return lambda: torch.stack(terms()).sum(0, dtype=dtype)

    def all_to_all(self, tensor: torch.Tensor, have: Deal, want: Deal) -> torch.Tensor:
        parts = [part(tensor, want, index) for index in range(self.size)]
        own, dim = parts[self.index].shape, have[0]
        shapes = [(*own[:dim], size, *own[dim + 1 :]) for size in extents(have)]
        widest = {dim: max(extents(have)), want[0]: max(extents(want))}
        largest = math.prod(widest.get(each, size) for each, size in enumerate(own))
        return join(self._start_swap(parts, shapes, largest)(), have)

    def start_exchange(self, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Callable[[], object]:
        by_host = dist.get_backend(self._group) == "gloo"  # it sends only from the host's memory
        parcels: list[Any] = [
            (dist.isend, peer, _bytes(each.cpu() if by_host else each)) for peer, each in sent
        ]
        buffers = [torch.empty_like(e, device="cpu") if by_host and not e.is_cpu else e for _, e in received]
        parcels += [(dist.irecv, peer, _bytes(buffer)) for (peer, _), buffer in zip(received, buffers)]
        operations = [
            dist.P2POp(f, data, self._ranks[peer], self._group) for f, peer, data in parcels if len(data)
        ]
        works = dist.batch_isend_irecv(operations) if operations else []
        copies = [(own, buffer) for (_, own), buffer in zip(received, buffers) if own is not buffer]

        def finish() -> None:
            while works:
                works.pop().wait()
            while copies:
                torch.Tensor.copy_(*copies.pop())
            operations.clear()

        return finish

    def _start_swap(
        self, parts: list[torch.Tensor], shapes: Sequence[Sequence[int]], largest: int
    ) -> Callable[[], list[torch.Tensor]]:
        """Sends each rank its part, as bytes. All-to-all takes unequal parts on more backends than
        reduce-scatter does. `largest` is the number of elements in the largest part of any rank."""
        order = sorted(range(self.size), key=self._positions.__getitem__)
        item = parts[0].itemsize
        sending, coming = [parts[i].numel() for i in order], [math.prod(shapes[i]) for i in order]
        if self._dtypes is not None:
            sending = coming = [largest] * self.size
        sent, received = parts[0].new_empty(sum(sending)), parts[0].new_empty(sum(coming))
        for index, slot in zip(order, torch.split_with_sizes(sent, sending)):
            slot[: parts[index].numel()].view(parts[index].shape).copy_(parts[index])
        counts = [
            [count * item for count in side] if self._dtypes is None else None for side in (coming, sending)
        ]
        work: Any = largest and dist.all_to_all_single(
            _bytes(received), _bytes(sent), counts[0], counts[1], self._group, async_op=True
        )

        def finish() -> list[torch.Tensor]:
            if work:
                work.wait()
            pieces = torch.split_with_sizes(received, coming)
            return [
                pieces[at][: math.prod(shape)].view(tuple(shape))
                for at, shape in zip(self._positions, shapes)
            ]

        return finish


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).as_strided((tensor.numel(),), (1,)).view(torch.uint8)


class Alone(Group):
    size, index, is_capturable = 1, 0, True

    def all_reduce(self, tensor: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        return tensor if overwrite else tensor.clone()

    def all_gather(self, tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        return [tensor]
