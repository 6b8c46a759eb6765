"""Puts a rank's shards in the places of a module's weights, with all that made those what they were."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.fake_weights import refresh_recurrent_layers
from meshwright.capture.tensor_queries import LEARNED
from meshwright.capture.tied_weights import is_same_view
from meshwright.quantization.weight import QuantizedWeight
from meshwright.torch_compat import is_wrapper
from meshwright.weights.names import named_weights


def share_memory(
    shards: dict[str, torch.Tensor], weights: Mapping[str, torch.Tensor], tie: Sequence[str]
) -> None:
    """Makes the shards of `weights` that overlap do so too. They have one layout, or are whole."""
    first = tie[0]
    if all(is_same_view(weights[first], weights[name]) for name in tie):
        shards.update(dict.fromkeys(tie, shards[first].data))
        return
    size, device = weights[first].untyped_storage().nbytes(), shards[first].device
    memory = torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()
    for name in tie:
        old = weights[name]
        view = shards[name].new_empty(0).set_(memory, old.storage_offset(), old.shape, old.stride())
        shards[name] = view.copy_(shards[name])


def replace_weights(module: torch.nn.Module, tensors: Mapping[str, torch.Tensor], needs_grad: bool) -> None:
    """Each weight stays the object that it was, with its attributes and in the lists that hold it."""
    others: dict[int, Any] = {}
    for name, old in named_weights(module).items():
        new, is_parameter = tensors[name], isinstance(old, torch.nn.Parameter)
        attributes = vars(old) | ({LEARNED: True} if old.requires_grad and not needs_grad else {})
        new = torch.nn.Parameter(new, needs_grad and old.requires_grad) if is_parameter else new
        if is_wrapper(old) or is_wrapper(new):
            others[id(old)] = new
            vars(new).update(attributes | vars(new) if isinstance(new, QuantizedWeight) else {})
        elif new is not old:
            torch_compat.swap_contents(old, new)
            vars(old).update(attributes)
    substitute(module, others)
    refresh_recurrent_layers(module)


def substitute(module: torch.nn.Module, by_id: Mapping[int, Any]) -> None:
    """Puts other tensors in every place of the weights with these ids."""
    for part in module.modules():
        for table in torch_compat.weight_tables(part):
            table.update({name: by_id[id(old)] for name, old in table.items() if id(old) in by_id})
