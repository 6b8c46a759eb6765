"""Operators on shards for which torch has none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.lowering.group import Group


def lookup(table: torch.Tensor, ids: torch.Tensor, start: int, rows: int, padding: int) -> torch.Tensor:
    """An embedding from the rows that begin at `start`, with zeros for other ranks' rows."""
    local, elsewhere = own_indices(ids, start, table.shape[0], rows)
    own_padding = padding - start if 0 <= padding - start < table.shape[0] else -1
    return torch.embedding(table, local, own_padding).masked_fill_(elsewhere.unsqueeze(-1), 0)


def mean_part(tensor: torch.Tensor, dims: Sequence[int], keepdim: bool, count: int) -> torch.Tensor:
    """This rank's term of a mean over `count` elements."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return (tensor.sum(list(dims), keepdim, dtype=wide) / count).to(tensor.dtype)


def delegated(
    body: Callable[..., Any], tensors: Sequence[torch.Tensor], sizes: Sequence[int], to: Any
) -> Any:
    """`body(*tensors)`, by whatever means `to` has."""
    return to(body, tensors, sizes)


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    start: int,
    classes: int,
    ignored: int,
    groups: Sequence[Group],
) -> torch.Tensor:
    """Each row's loss, from the classes that begin at `start`. Only three numbers per row travel."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    skipped, own = target == ignored, wide.shape[1]
    shifted = wide - row_maxima(wide, groups)
    local, elsewhere = own_indices(target.long().masked_fill(skipped, 0), start, own, classes)
    picked = shifted.gather(1, local[:, None]).squeeze(1).masked_fill(elsewhere, 0) if own else shifted.sum(1)
    sums = torch.stack([shifted.exp().sum(1), picked])
    for group in groups:
        sums = group.all_reduce(sums)
    return (sums[0].log() - sums[1]).masked_fill(skipped, 0).to(logits.dtype)


def row_maxima(logits: torch.Tensor, groups: Sequence[Group]) -> torch.Tensor:
    """Over the classes of all ranks, as a column without a gradient. A rank may have no class."""
    rows, own = logits.shape
    top = logits.detach().amax(1, keepdim=True) if own else logits.new_full((rows, 1), -torch.inf)
    for group in groups:
        top = torch.cat(group.all_gather(top, 1, [1] * group.size), 1).amax(1, keepdim=True)
    return top


def own_indices(ids: torch.Tensor, start: int, own: int, total: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices into this rank's part, and which of them belong to another rank.

    An id outside the whole range stays out of range, so that it fails as it does on one device.
    """
    local = ids - start
    elsewhere = (local < 0) | (local >= own)
    return local.masked_fill(elsewhere & (ids >= 0) & (ids < total), 0), elsewhere
