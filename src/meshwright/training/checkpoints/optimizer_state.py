"""Which optimizer state can move to other shards, and putting state back without changing it."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor

from meshwright.distributed.world import World
from meshwright.errors import LoadError
from meshwright.torch_compat import tree_leaves
from meshwright.training.checkpoints import shard_state, typed_json


def names_in(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> list[list[str]]:
    """The names of its parameters, by group."""
    names = {id(each): name for name, each in model.named_parameters()}
    if not all(id(each) in names for group in optimizer.param_groups for each in group["params"]):
        raise LoadError(
            "The optimizer holds a parameter that is not the split model's. Build it from model.parameters() "
            "after parallelize, and keep the state of any other in extra=."
        )
    return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]


def is_elementwise(value: Any, parameter: Tensor) -> bool:
    """Whether it has a value for each of the parameter's, so that it splits as the parameter does."""
    is_tensor = isinstance(value, Tensor) and shard_state.is_plain(value)
    return is_tensor and value.ndim > 0 and value.shape == parameter.shape


def holds_arrays(value: Any) -> bool:
    """More than a step count or a setting does."""
    return any(
        (isinstance(each, Tensor) and (each.numel() != 1 or not shard_state.is_plain(each)))
        or isinstance(each, np.ndarray)
        for each in tree_leaves(value)
    )


def tied_to_shards(world: World, optimizer: torch.optim.Optimizer, own: Mapping[str, Tensor]) -> set[str]:
    """The weights whose state cannot move. Every rank calls this, with the shards that it saves.

    State can move if it is elementwise tensors and scalars, with the same dtypes and scalars on all shards.
    """

    def outline(name: str, parameter: Tensor) -> int | None:
        state = dict(optimizer.state.get(parameter, {}))
        state |= {key: each.dtype for key, each in state.items() if is_elementwise(each, parameter)}
        if holds_arrays(list(state.values())) or not all(
            type(key) is str and "/" not in key for key in state
        ):
            return None
        return zlib.crc32(msgspec.json.encode(typed_json.encode(state, f"optimizer.state[{name}]")))

    mine = world.run_on_all(lambda: {name: outline(name, each) for name, each in own.items() if each.numel()})
    outlines = defaultdict(set)
    for message in world.exchange(msgspec.json.encode(mine)):
        for name, each in msgspec.json.decode(message).items():
            outlines[name].add(each)
    return {name for name, seen in outlines.items() if None in seen or len(seen) > 1}


def restore(
    optimizer: torch.optim.Optimizer,
    groups: list[dict[str, Any]],
    movable: Mapping[str, dict[str, Any]],
    as_saved: Mapping[Any, Any],
    parameters: Mapping[str, tuple[Tensor, torch.dtype]],
) -> None:
    """`as_saved` has the keys of `optimizer.state`, and `parameters` the dtype that each was saved in.

    `load_state_dict` converts every tensor to its parameter's dtype, which would spoil integer codes and
    the float32 state of a 16-bit weight, and it takes text for a list. So these are put back afterwards.
    """
    optimizer.load_state_dict({"state": dict(movable), "param_groups": groups})
    for name, state in movable.items():
        parameter, dtype = parameters[name]
        loaded = optimizer.state[parameter]
        for key, value in state.items():
            if not isinstance(value, Tensor):
                loaded[key] = value
            elif value.dtype != dtype and loaded[key].dtype != value.dtype:
                loaded[key] = value.to(loaded[key].device)
    optimizer.state.update(as_saved)
