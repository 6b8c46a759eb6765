"""Data loaders whose batches are those of several ranks together."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from meshwright.errors import ShardingError


def widened(loader: DataLoader[Any], parts: int) -> DataLoader[Any]:
    if parts == 1:
        return loader
    if loader.batch_sampler is None:
        raise ShardingError(
            "This data loader makes no batches, so those of the ranks cannot be joined. Give it a "
            "batch_size, or leave out inputs='local'."
        )
    wide, own = copy.copy(loader), loader.batch_sampler
    if type(own) is BatchSampler:
        size = own.batch_size * parts
        vars(wide).update(batch_size=size, batch_sampler=BatchSampler(own.sampler, size, own.drop_last))
    else:
        vars(wide).update(batch_sampler=_Joined(own, parts))
    return wide


class _Joined:
    def __init__(self, batches: Any, parts: int) -> None:
        self.batch_sampler, self._parts = batches, parts

    def __iter__(self) -> Iterator[list[Any]]:
        batches = iter(self.batch_sampler)
        while joined := [index for batch in itertools.islice(batches, self._parts) for index in batch]:
            yield joined

    def __len__(self) -> int:
        return -(-len(self.batch_sampler) // self._parts)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batch_sampler, "set_epoch"):
            self.batch_sampler.set_epoch(epoch)
