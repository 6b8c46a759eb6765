"""State dicts of whole tensors, which is how other libraries save and load a model and its optimizer."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from meshwright.capture.graph import bytes_of
from meshwright.distributed.world import WAIT_SECONDS, World
from meshwright.errors import LoadError
from meshwright.runtime.guards.optimizers import SHARDS
from meshwright.runtime.module import SplitModule, engine_of, gives_shards, giving_shards, mix_in
from meshwright.runtime.state_dict import on_host
from meshwright.torch_compat import tree_map_only
from meshwright.training.checkpoints import optimizer_state, typed_json
from meshwright.weights.shard import Shard, shard_in
from meshwright.weights.sources import select
from meshwright.weights.spill import host_copy

BY_RANK = "meshwright_by_rank"
"""In place of a parameter's state that cannot be made whole: what `torch.save` made of each rank's."""


class _WholeStateDict(SplitModule):
    """`state_dict` gathers the weights, so every rank must call it. `load_state_dict` takes whole ones."""

    _meshwright_gathers_state = True

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if gives_shards():
            return super().state_dict(*args, **kwargs)
        with giving_shards():
            state = super().state_dict(*args, **kwargs | {"keep_vars": True})
        own = {id(each) for each in (*self.parameters(), *self.buffers())}
        weights = {name: each for name, each in state.items() if id(each) in own}
        state.update(whole_weights(engine_of(self).world, weights, "state_dict", keeps=True))
        return state

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return super(SplitModule, self).load_state_dict(*args, **kwargs)


def use_whole_state_dicts(model: SplitModule) -> None:
    if not isinstance(model, _WholeStateDict):
        mix_in(model, _WholeStateDict)
        model.register_load_state_dict_pre_hook(_take_own_parts)  # type: ignore[no-untyped-call]


def _take_own_parts(model: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    for name, weight in named:
        if (shard := shard_in(weight)) and isinstance(value := state.get(prefix + name), torch.Tensor):
            if value.shape != shard.shape:
                raise LoadError(
                    f"{prefix}{name} has shape {list(value.shape)} in the state dict, and "
                    f"{list(shard.shape)} in the model. Load the whole weights of the same model."
                )
            state[prefix + name] = select(value, shard.selection)


def whole_weights(
    world: World, weights: Mapping[str, torch.Tensor], call: str, keeps: bool
) -> dict[str, torch.Tensor]:
    """With each shard gathered on the host, on the ranks that keep one. `call` is the user's."""
    shards = {id(each): each for each in weights.values() if shard_in(each)}
    with world.lock:
        if shards:
            world.require_all_ranks(call, WAIT_SECONDS)
        wholes = {key: on_host(each, keeps) for key, each in shards.items()}
    return {name: wholes[id(each)] if id(each) in wholes else each.detach() for name, each in weights.items()}


def whole_optimizer_state(optimizer: torch.optim.Optimizer, keeps: bool) -> dict[str, Any]:
    """The `state_dict` that it would have on one device. Every rank must call this."""
    saved = optimizer.state_dict()
    split = {key: each for key, each in _parameters(optimizer, saved).items() if shard_in(each)}
    if not split:
        return saved
    world = _shard_of(next(iter(split.values()))).world
    groups = [{k: v for k, v in group.items() if k != SHARDS} for group in saved["param_groups"]]
    state = dict(saved["state"])
    with world.lock:
        world.require_all_ranks("state_dict of an optimizer", WAIT_SECONDS)
        tied = optimizer_state.tied_to_shards(world, optimizer, {str(key): e for key, e in split.items()})
        outlines = _outlines(world, state, {key: e for key, e in split.items() if str(key) not in tied})
        for key, parameter in split.items():
            own = state.pop(key, {})
            if str(key) in tied:
                by_rank = world.exchange(_serialized(own))
                state[key] = {BY_RANK: [_as_tensor(each) for each in by_rank] if keeps else []}
            elif key in outlines:
                state[key] = _gathered(own, outlines[key], parameter, keeps)
    return {
        **saved,
        "state": dict(sorted(state.items(), key=lambda each: str(each[0]))),
        "param_groups": groups,
    }


def load_whole_optimizer_state(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> None:
    """Each rank takes its own part, and copies it, since the rest may lie in a mapped file."""
    state = dict(saved["state"])
    for key, parameter in _parameters(optimizer, saved).items():
        if key in state:
            state[key] = _own_state(state[key], shard_in(parameter))
    optimizer.load_state_dict({**saved, "state": state})


def _parameters(optimizer: torch.optim.Optimizer, saved: Mapping[str, Any]) -> dict[int, torch.Tensor]:
    """By their keys in the state dict. `load_state_dict` has its own errors for groups that do not fit."""
    groups = zip(saved["param_groups"], optimizer.param_groups, strict=False)
    return {k: each for old, new in groups for k, each in zip(old["params"], new["params"], strict=False)}


def _shard_of(parameter: torch.Tensor) -> Shard:
    shard = shard_in(parameter)
    assert shard
    return shard


def _outlines(world: World, state: Mapping[int, Any], split: Mapping[int, torch.Tensor]) -> dict[int, Any]:
    """Each state with dtypes for its elementwise tensors. A rank without a part may have no state."""
    own = {
        key: typed_json.encode(
            {n: v.dtype if optimizer_state.is_elementwise(v, each) else v for n, v in state[key].items()},
            "optimizer.state",
        )
        for key, each in split.items()
        if each.numel() and state.get(key)
    }
    reports = (msgspec.json.decode(each) for each in world.exchange(msgspec.json.encode(own)))
    return {int(key): typed_json.decode(each) for report in reports for key, each in report.items()}


def _gathered(own: Any, outline: Mapping[str, Any], parameter: torch.Tensor, keeps: bool) -> dict[str, Any]:
    state = dict(outline)
    for name, dtype in outline.items():
        if isinstance(dtype, torch.dtype):
            part = own[name] if name in own else torch.zeros(parameter.shape, dtype=dtype)
            whole = _shard_of(parameter).gather(part.to(parameter.device))
            state[name] = host_copy(whole) if keeps else None
    return state


def _own_state(state: Any, shard: Shard | None) -> Any:
    if BY_RANK in state:
        if not shard or len(state[BY_RANK]) != shard.world.size:
            raise LoadError(
                "This optimizer's state is not one plain value for each element, so it fits only the shards "
                f"that it was saved from. Resume on {len(state[BY_RANK])} ranks, with the same options."
            )
        return torch.load(io.BytesIO(bytes_of(state[BY_RANK][shard.world.rank])), "cpu", weights_only=True)
    if shard is None:
        return tree_map_only(torch.Tensor, torch.clone, state)
    whole = {n: v for n, v in state.items() if isinstance(v, torch.Tensor) and v.shape == shard.shape}
    if optimizer_state.holds_arrays([each for name, each in state.items() if name not in whole]):
        raise LoadError(
            f"The optimizer's state of {shard.name} is not one plain value for each element, so it cannot be "
            "divided among the ranks. Use strategy='data', or start a new optimizer."
        )
    rest = tree_map_only(torch.Tensor, torch.clone, {n: v for n, v in state.items() if n not in whole})
    return rest | {name: select(each, shard.selection) for name, each in whole.items()}


def _serialized(state: Any) -> bytes:
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
