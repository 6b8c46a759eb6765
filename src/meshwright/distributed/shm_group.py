"""Collectives through shared memory, for the CPU ranks of one host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from meshwright.distributed.shm import SLOT_BYTES, Segment
from meshwright.lowering.group import Deal, Group, Parcel, extents, part

_MOST_VIEWS = 256
_SMALL_BYTES = 1 << 16
"""Below this, the number of calls matters more than the bytes."""


class SharedGroup(Group):
    def __init__(self, segment: Segment, backend: Group) -> None:
        """`backend` has the same ranks, and serves for messages between two of them."""
        self.size, self.index, self.segment, self._backend = backend.size, backend.index, segment, backend
        with torch.inference_mode(False):
            memory = torch.frombuffer(segment.memory, dtype=torch.uint8)
            self._slots = [
                [memory.narrow(0, segment.slot_offset(turn, each), SLOT_BYTES) for each in range(self.size)]
                for turn in (0, 1)
            ]
        self._views: dict[tuple[object, ...], list[list[torch.Tensor]]] = {}

    def all_reduce(self, tensor: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        size = tensor.nbytes
        if size > SLOT_BYTES:
            return self._sum_in_rounds(tensor)
        key = (tensor.shape, tensor.dtype)
        views = self._views.get(key) or self._make_views(key, [tensor.shape] * self.size, tensor.dtype)
        terms = views[self.segment.board.turn]
        terms[self.index].copy_(tensor)
        self.segment.meet(size)
        return torch.add(terms[0], terms[1]) if self.size == 2 else _sum(terms)

    def start_sums(self, tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """The rank's own core does the work, so nothing could overlap. Only small tensors gain by joining."""
        small = [index for index, each in enumerate(tensors) if each.nbytes < _SMALL_BYTES]
        sums = dict(zip(small, super().start_sums([tensors[index] for index in small])() if small else ()))
        totals = [sums[i] if i in sums else self.all_reduce(each) for i, each in enumerate(tensors)]
        return lambda: totals

    def start_exchange(self, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Callable[[], object]:
        return self._backend.start_exchange(sent, received)

    def reduce_scatter(self, tensor: torch.Tensor, deal: Deal) -> torch.Tensor:
        """Each rank writes only the others' parts, and adds only its own."""
        if tensor.nbytes < _SMALL_BYTES:
            return super().reduce_scatter(tensor, deal)
        parts = [part(tensor, deal, index) for index in range(self.size)]
        total, step = tensor.new_empty(parts[self.index].shape), SLOT_BYTES // tensor.itemsize // self.size
        flat = [each.reshape(-1) for each in parts]
        slots = self._flat_slots(tensor.dtype)
        for start in range(0, max(map(len, flat)), step):
            own, chunks = slots[self.segment.board.turn], [each[start : start + step] for each in flat]
            for index, chunk in enumerate(chunks):
                if index != self.index:
                    own[self.index][index * step : index * step + len(chunk)] = chunk
            self.segment.meet(tensor.nbytes)
            terms = [slot[self.index * step :][: len(chunks[self.index])] for slot in own]
            terms[self.index] = chunks[self.index]
            _sum(terms, total.view(-1)[start : start + step])
        return total

    def _sum_in_rounds(self, tensor: torch.Tensor) -> torch.Tensor:
        total, step = tensor.new_empty(tensor.shape), SLOT_BYTES // tensor.itemsize
        slots = self._flat_slots(tensor.dtype)
        for result, chunk in zip(total.view(-1).split(step), tensor.reshape(-1).split(step)):
            terms = [slot[: len(chunk)] for slot in slots[self.segment.board.turn]]
            terms[self.index].copy_(chunk)
            self.segment.meet(tensor.nbytes)
            _sum(terms, result)
        return total

    def _flat_slots(self, dtype: torch.dtype) -> list[list[torch.Tensor]]:
        shapes = [(SLOT_BYTES // dtype.itemsize,)] * self.size
        return self._views.get((dtype,)) or self._make_views((dtype,), shapes, dtype)

    def all_gather(self, tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        before, after = tensor.shape[:dim], tensor.shape[dim + 1 :]
        shapes = [(*before, size, *after) for size in sizes]
        largest = math.prod(before) * max(sizes) * math.prod(after) * tensor.itemsize
        if largest > SLOT_BYTES:
            pieces = [tensor.new_empty(shape) for shape in shapes]
            self._gather_into(pieces, tensor, dim)
            return pieces
        key = (*shapes, tensor.dtype)
        pieces = (self._views.get(key) or self._make_views(key, shapes, tensor.dtype))[
            self.segment.board.turn
        ]
        pieces[self.index].copy_(tensor)
        self.segment.meet(~largest)
        return pieces

    def gather(self, tensor: torch.Tensor, deal: Deal) -> torch.Tensor:
        (dim, outer, widths, _), sizes = deal, extents(deal)
        shape = (*tensor.shape[:dim], sum(sizes), *tensor.shape[dim + 1 :])
        if outer > 1 or len(widths) > 1 or math.prod(shape) * tensor.itemsize <= SLOT_BYTES:
            return super().gather(tensor, deal)
        whole = tensor.new_empty(shape)
        self._gather_into(torch.split_with_sizes(whole, sizes, dim), tensor, dim)
        return whole

    def _gather_into(self, pieces: Sequence[torch.Tensor], tensor: torch.Tensor, dim: int) -> None:
        """In rounds. Each piece is dense from `dim` on, and its dims before that are evenly spaced."""
        rows, room = math.prod(tensor.shape[:dim]), SLOT_BYTES // tensor.itemsize
        own, tables = tensor.reshape(rows, -1), [piece.view(rows, -1) for piece in pieces]
        widest = max(table.shape[1] for table in tables)
        height = max(1, room // widest)
        for top, left in itertools.product(range(0, rows, height), range(0, widest, room)):
            block = (slice(top, top + height), slice(left, left + room))
            parts = [table[block] for table in tables]
            for each, received in zip(
                parts, self.all_gather(own[block], 1, [each.shape[1] for each in parts])
            ):
                each.copy_(received)

    def _make_views(
        self, key: tuple[object, ...], shapes: Sequence[Sequence[int]], dtype: torch.dtype
    ) -> list[list[torch.Tensor]]:
        if len(self._views) >= _MOST_VIEWS:
            self._views.clear()
        with torch.inference_mode(False):
            self._views[key] = [
                [
                    slot.view(dtype)[: math.prod(shape)].view(tuple(shape))
                    for slot, shape in zip(slots, shapes)
                ]
                for slots in self._slots
            ]
        return self._views[key]


def _sum(terms: Sequence[torch.Tensor], out: torch.Tensor | None = None) -> torch.Tensor:
    """Every rank adds in the same order, so all get the same bits. Narrow floats are rounded once."""
    if len(terms) > 2 and terms[0].is_floating_point() and terms[0].itemsize < 4:
        wide = _sum([terms[0].float(), *terms[1:]])
        return wide.to(terms[0].dtype) if out is None else out.copy_(wide)
    total = torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        total += term
    return total
