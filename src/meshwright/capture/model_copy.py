"""A copy of a model that no longer refers to the original."""

from __future__ import annotations

import copy
import types
from collections.abc import Iterable
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.fingerprint import closure_of
from meshwright.errors import CaptureError
from meshwright.torch_compat import is_wrapper

_UNCOPYABLE = (TypeError, RuntimeError)


def copy_on_same_memory(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy whose weights are new objects on the memory of the module's."""
    weights = (*module.parameters(), *module.buffers())
    return _copy(module, {id(each): _alias(each) for each in weights})


def copy_sharing(module: torch.nn.Module, shared: Iterable[object]) -> torch.nn.Module:
    """A deep copy, but for `shared` and for attributes that cannot be copied, such as locks."""
    return _copy(module, {id(each): each for each in shared})


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    if is_wrapper(tensor):
        return tensor
    with torch.inference_mode(tensor.is_inference()):
        alias = torch_compat.make_subclass(type(tensor), tensor.detach(), tensor.requires_grad)
    vars(alias).update(vars(tensor))
    return alias


def _copy(module: torch.nn.Module, kept: dict[int, Any]) -> torch.nn.Module:
    for path, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            raise CaptureError(
                f"{path or 'The model'} is TorchScript, which cannot be captured. Pass it unscripted."
            )
    try:
        copied = copy.deepcopy(module, memo := dict(kept))
    except _UNCOPYABLE:
        parts = {id(part): part for part in module.modules()}
        for attribute in (each for part in parts.values() for each in vars(part).values()):
            try:
                copy.deepcopy(attribute, kept | parts)
            except _UNCOPYABLE:
                kept[id(attribute)] = attribute
        copied = copy.deepcopy(module, memo := dict(kept))
    for part in copied.modules():
        _rebind_within(vars(part), memo)
        for attribute in vars(part).values():
            if isinstance(attribute, dict | list) and id(attribute) not in kept:
                _rebind_within(attribute, memo)
    return copied


def _rebind_within(container: Any, memo: dict[int, Any]) -> None:
    """`deepcopy` shares functions, so a `lambda x: self.drop(x)` would go on using the original `self`."""
    for key, old in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if not isinstance(old, types.FunctionType) or len(contents := closure_of(old)) != len(
            old.__closure__ or ()
        ):
            continue
        copies = [
            memo.get(id(each), each) if isinstance(each, torch.nn.Module | torch.nn.Parameter) else each
            for each in contents
        ]
        if any(each is not same for each, same in zip(contents, copies, strict=True)):
            cells = tuple(
                cell if each is same else types.CellType(same)
                for cell, each, same in zip(old.__closure__ or (), contents, copies, strict=True)
            )
            new = container[key] = types.FunctionType(
                old.__code__, old.__globals__, old.__name__, old.__defaults__, cells
            )
            new.__kwdefaults__ = old.__kwdefaults__
            vars(new).update(vars(old))
