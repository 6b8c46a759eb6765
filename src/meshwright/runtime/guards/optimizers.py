"""What optimizers and gradient scalers need to be right on shards.

Neither passes through the model, so torch's hooks around every step are used, and three methods are wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from meshwright import torch_compat
from meshwright.capture.fingerprint import is_installed
from meshwright.errors import RankError, ShardingError
from meshwright.runtime.guards.fused_adam import fused, groups_to_fuse
from meshwright.runtime.guards.weight_sync import note_step
from meshwright.runtime.shard_tensor import ShardTensor, local, unmarked
from meshwright.weights.shard import Shard, shard_in, stepped_optimizers

SHARDS = "meshwright_shards"
"""In each group of a `state_dict` that has shards: which parts of the weights the state is for."""
_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD SparseAdam"
_SECONDS_TO_LOAD = 10.0
_HOOK = -1
"""The key of our hooks on one optimizer. torch counts its own from 0."""
_STEPPED = "_meshwright_stepped"

_copies: Any = WeakIdKeyDictionary()
"""For each trainable tensor of an original model, the split copies of that model."""
_elementwise: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()
"""The number of groups that each had when it was tried."""
_stepping: WeakKeyDictionary[Optimizer, contextlib.ExitStack] = WeakKeyDictionary()
_agreeing: WeakSet[Any] = WeakSet()


def guard_optimizers() -> None:
    _install()
    pending: list[Any] = [torch.amp.GradScaler]
    while pending:  # a vendor's may find overflows in its own way
        pending += (kind := pending.pop()).__subclasses__()
        torch_compat.wrap_unscaling(kind, _agreeing_on_overflow)


def guard_original(tensors: Iterable[Tensor], copy: torch.nn.Module) -> None:
    for tensor in tensors:
        _copies.setdefault(tensor, WeakSet()).add(copy)


def end_failed_steps() -> None:
    """A step that has raised an error ran no hook after it."""
    for optimizer in list(_stepping):
        _stepping.pop(optimizer).close()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    save, load = Optimizer.state_dict, Optimizer.load_state_dict

    @functools.wraps(save)
    def state_dict(optimizer: Optimizer) -> Any:
        _mark_again(optimizer)  # if its last step has failed
        _unmark_state(optimizer)
        state = save(optimizer)
        for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
            saved.update({SHARDS: label} if (label := _label(group["params"])) else {})
            for key, parameter in zip(saved["params"], group["params"], strict=False):
                if shard_in(parameter) and isinstance(own := state["state"].get(key), dict):
                    state["state"][key] = {name: _labelled(each, parameter) for name, each in own.items()}
        return state

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: Any) -> Any:
        _require_fit(optimizer, state_dict)
        groups = [{k: v for k, v in group.items() if k != SHARDS} for group in state_dict["param_groups"]]
        return load(optimizer, {**state_dict, "param_groups": groups})

    Optimizer.state_dict, Optimizer.load_state_dict = state_dict, load_state_dict  # type: ignore[method-assign,assignment]


def _labelled(value: Any, parameter: Tensor) -> Any:
    """The tensors have labels too, since a script may load them with other groups."""
    if type(value) is not Tensor or value.shape != parameter.shape:
        return value
    vars(alias := value.detach())[SHARDS] = _label([parameter])
    return alias


def _label(parameters: Iterable[Tensor]) -> str:
    shards = list(map(shard_in, parameters))
    parts = [
        each and (each.shape, sorted((dim, list(runs)) for dim, runs in each.selection.items()))
        for each in shards
    ]
    first = next(filter(None, shards), None)
    return f"{zlib.crc32(repr(parts).encode()):08x} of rank {first.world.rank}" if first else ""


def _require_fit(optimizer: Optimizer, state: Any) -> None:
    """If all ranks load a state at about the same time, a refusal reaches them all."""
    pairs = list(zip(state["param_groups"], optimizer.param_groups, strict=False))

    def check() -> None:
        for saved, group in pairs:
            _require_own_shards(saved, group["params"])
            for key, parameter in zip(saved["params"], group["params"], strict=False):
                _require_own_state(state["state"].get(key, {}), parameter)

    shards = _shards_in(optimizer)
    if not (shards and any(SHARDS in saved for saved, _ in pairs)):
        return check()
    with (world := shards[0][1].world).lock:
        try:
            world.require_all_ranks("load_state_dict of an optimizer", _SECONDS_TO_LOAD)
        except RankError:
            return check()
        return world.run_on_all(check)


def _require_own_shards(saved: dict[str, Any], parameters: Iterable[Tensor]) -> None:
    """A state without a label is taken on trust: the first release wrote none."""
    if SHARDS in saved and saved[SHARDS][:8] != _label(parameters)[:8]:
        raise ShardingError(
            f"This optimizer state is for the shards{saved[SHARDS][8:]}, and this optimizer holds others. "
            "Use meshwright.save and meshwright.load, or let each rank save and load its own state."
        )


def _require_own_state(state: Any, parameter: Tensor) -> None:
    shard, values = shard_in(parameter), state.values() if isinstance(state, dict) else ()
    tensors = [each for each in values if isinstance(each, Tensor)]
    for tensor in tensors:
        _require_own_shards(vars(tensor), [parameter])
    shapes = {each.shape for each in tensors}
    if shard and shard.shape in shapes - {parameter.shape}:
        raise ShardingError(
            f"This optimizer state is for the whole of {shard.name}, and this rank holds a shard. Resume "
            "from a checkpoint that meshwright.save wrote, or start a new optimizer."
        )


def _unmark_state(optimizer: Optimizer) -> None:
    """State that was made like a parameter, outside a step, is meant to be a shard."""
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({key: local(each) for key, each in state.items() if isinstance(each, ShardTensor)})


def _shards_in(optimizer: Optimizer) -> list[tuple[Tensor, Shard]]:
    held = (each for group in optimizer.param_groups for each in group["params"])
    return [(each, shard) for each in held if (shard := shard_in(each))]


def _agreeing_on_overflow(unscale: Callable[..., Any]) -> Callable[..., Any]:
    """An overflow in one rank's shard is one on all, so that all skip the step and lower the scale."""
    if unscale in _agreeing:
        return unscale

    @functools.wraps(unscale)
    def agreeing(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not (shards := _shards_in(optimizer)):
            return unscale(scaler, optimizer, *args, **kwargs)
        with unmarked(each for each, _ in shards):
            found = unscale(scaler, optimizer, *args, **kwargs)
        world, mesh = shards[0][1].world, shards[0][1].mesh
        total = torch.zeros(1, device=world.device) + sum(each.to(world.device) for each in found.values())
        with world.lock:
            world.sync_call("GradScaler's check for overflows", may_wait=False)
            for group in world.groups(mesh):
                total = group.all_reduce(total)
        # A fused optimizer takes only 1 for an overflow.
        flag = total.clamp(max=1).reshape(())
        return {device: torch.zeros_like(each) for device, each in found.items()} | {world.device: flag}

    _agreeing.add(agreeing)
    return agreeing


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        _require_own_shards(group, group["params"])  # it was loaded by a class that does so itself
        group.pop(SHARDS, None)
    if shards := [each for each, _ in _shards_in(optimizer)]:
        _prepare_for_shards(optimizer, shards)
    # The user's own optimizer gets the warnings, as the user's hooks do.
    if (shards or groups_to_fuse(optimizer)) and is_installed(type(optimizer).__module__):
        before, after = torch_compat.step_hooks(optimizer)
        before[_HOOK], after[_HOOK] = _unmark, _mark_again
        before.move_to_end(_HOOK)
        after.move_to_end(_HOOK, last=False)


def _prepare_for_shards(optimizer: Optimizer, shards: list[Tensor]) -> None:
    groups = [group for group in optimizer.param_groups if any(map(shard_in, group["params"]))]
    if _elementwise.get(optimizer) != len(groups):
        if not all(_is_elementwise(optimizer, group) for group in groups):
            raise ShardingError(
                f"{type(optimizer).__name__} does not update each element on its own, so on shards it would "
                "differ from one device. Use one that does, such as torch.optim.AdamW, or keep the weights "
                "whole with strategy='data'."
            )
        _elementwise[optimizer] = len(groups)
        _unmark_state(optimizer)

    for each in shards if isinstance(optimizer, torch.optim.SparseAdam) else ():
        if each.grad is not None and not each.numel():  # a rank that holds none of a table looks nothing up
            each.grad = local(each.grad).to_sparse()

    stepped_optimizers.add(optimizer)


def _mark_again(optimizer: Optimizer, *_: Any) -> None:
    if stepping := _stepping.pop(optimizer, None):
        stepping.close()


def _unmark(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    def begin() -> None:
        _mark_again(optimizer)
        groups, stack = groups_to_fuse(optimizer), _stepping.setdefault(optimizer, contextlib.ExitStack())
        stack.enter_context(unmarked(each for each, _ in _shards_in(optimizer)))
        stack.enter_context(fused(optimizer, groups))

    def marking(closure: Callable[[], Any]) -> Any:
        end_failed_steps()
        try:
            return closure()
        finally:
            begin()

    begin()
    if closure := args[1] if args[1:] and callable(args[1]) else None:
        return (args[0], functools.partial(marking, closure), *args[2:]), kwargs
    closure = kwargs.get("closure")
    return (args, {**kwargs, "closure": functools.partial(marking, closure)}) if closure else None


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """The original may be trained beside its copy. It then has new gradients at each step."""
    note_step()
    originals = [each for group in optimizer.param_groups for each in group["params"] if each in _copies]
    gradients: list[Any] = [each.grad for each in originals if each.grad is not None]
    is_new = any(
        getattr(each, _STEPPED, None) != torch_compat.version_of(each) and bool(each.to_dense().any())
        for each in gradients
    )
    for gradient in gradients:
        setattr(gradient, _STEPPED, torch_compat.version_of(gradient))
    copies = () if is_new else {copy for each in originals for copy in _copies[each]}
    if any(each.grad is not None for copy in copies for each in copy.parameters()):
        raise ShardingError(
            "This optimizer holds the original model's parameters, and the gradients went to the split "
            "model, which is a copy. Build the optimizer after parallelize, from the parameters of what it "
            "returned."
        )


def _is_elementwise(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Of an unknown optimizer, new ones with the same settings update a small matrix and its quarters."""
    kind: Any = type(optimizer)
    if any(kind is getattr(torch.optim, name) for name in _ELEMENTWISE.split()):
        return True
    if any(isinstance(each, Optimizer) for each in vars(optimizer).values()):  # the inner one is checked
        return True
    settings = {name: each for name, each in group.items() if name not in ("params", "param_names")}
    settings |= {"lr": 0.1} if settings.get("lr") is not None else {}
    accepted = {name: settings[name] for name in inspect.signature(kind).parameters if name in settings}
    random = torch.Generator().manual_seed(0)
    values = torch.randn(4, 6, 8, generator=random, dtype=torch.float32, device="cpu").to(
        group["params"][0].device
    )

    def updated(rows: slice, columns: slice) -> Any:
        start, *gradients = values[:, rows, columns]
        parameter = torch.nn.Parameter(start.clone())
        trial = kind([{**settings, "params": [parameter]}], **accepted)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            trial.step()
        return parameter.detach() - start

    try:
        whole = updated(slice(None), slice(None))
        quarters = [(r, c) for r in (slice(2), slice(2, None)) for c in (slice(3), slice(3, None))]
        limit = 1e-4 * float(whole.abs().max())
        return all(torch.allclose(updated(*each), whole[each], rtol=0, atol=limit) for each in quarters)
    except Exception:  # it cannot be tried, so it cannot be trusted
        return False
