"""Tensors that are different objects on the same memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping

import torch

from meshwright.torch_compat import is_wrapper


def ties(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Groups of names, in each of which a write to one tensor can show in another."""
    by_storage: dict[object, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        if (storage := _storage(tensor)) is not None:
            by_storage[storage].append(name)
    groups = {name: [name] for name in tensors}
    for names in by_storage.values():
        for first, second in itertools.combinations(names, 2):
            if groups[first] is not groups[second] and overlap(tensors[first], tensors[second]):
                groups |= dict.fromkeys(joined := groups[first] + groups[second], joined)
    return [group for name, group in groups.items() if len(group) > 1 and group[0] == name]


def is_same_view(first: torch.Tensor, second: torch.Tensor) -> bool:
    def view(tensor: torch.Tensor) -> object:
        return _storage(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    return view(first) == view(second)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if _storage(first) is None or _storage(first) != _storage(second):
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    if end <= other_start or other_end <= start:
        return False
    if start == other_start or first.itemsize != second.itemsize:
        return True
    # The columns of one matrix lie between each other without touching.
    taken = torch.zeros(max(end, other_end) // first.itemsize, dtype=torch.bool, device="cpu")
    taken.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(1)
    return bool(taken.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def _storage(tensor: torch.Tensor) -> object:
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper(tensor))
    return tensor.untyped_storage() if is_plain and tensor.numel() else None


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """In bytes."""
    start = int(tensor.storage_offset())
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize
