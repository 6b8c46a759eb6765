"""Puts fake tensors in place of a model's weights, for the length of a capture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import SHARD
from meshwright.capture.recorder import Recorder, Tensor
from meshwright.sharding.sizes import Shape


@contextlib.contextmanager
def fake_weights(
    module: torch.nn.Module,
    recorder: Recorder,
    whole_shapes: Mapping[str, Shape],
    originals: Mapping[str, torch.Tensor],
) -> Iterator[list[list[Tensor]]]:
    """Gives the parameters and the buffers. `originals` count as the weights that were copied from them."""
    fakes: dict[int, torch.Tensor] = {}
    recorded = []
    for kind, named in (("parameter", module.named_parameters()), ("buffer", module.named_buffers())):
        own = {}
        for name, tensor in named:
            fake = recorder.source(name, whole_shapes.get(name, tensor.shape), tensor.dtype, kind)
            own[id(tensor)] = _like(fake, tensor)
            recorder.stand_in(tensor, fake)
            recorder.stand_in(originals.get(name, tensor), fake)
        fakes |= own
        recorded.append([recorder.tensor(fake) for fake in own.values()])
    tables: list[Any] = [table for each in module.modules() for table in torch_compat.weight_tables(each)]
    before = [dict(table.items()) for table in tables]
    for table in tables:
        table.update({name: fakes[id(tensor)] for name, tensor in table.items() if tensor is not None})
    try:
        refresh_recurrent_layers(module)
        yield recorded
    finally:
        for table, real in zip(tables, before, strict=True):
            table.update(real)
        refresh_recurrent_layers(module)


def _like(fake: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """With the attributes that the model has put on it, and passing for a parameter if it is one."""
    vars(fake).update({name: each for name, each in vars(real).items() if not hasattr(fake, name)})
    vars(fake).pop(SHARD, None)
    if isinstance(real, torch.nn.Parameter):
        vars(fake)[torch_compat.IS_PARAMETER] = True
    return fake


def refresh_recurrent_layers(module: torch.nn.Module) -> None:
    """They keep a list of their weights, and would otherwise renew it in the middle of `forward`."""
    for part in module.modules():
        if isinstance(part, torch.nn.RNNBase):
            torch_compat.refresh_flat_weights(part)
