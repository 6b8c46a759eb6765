"""Values for a model that was built on `meta`: from `weights=`, or from `init=`."""

from __future__ import annotations

import contextlib
import inspect
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from meshwright import torch_compat
from meshwright.capture.fake_weights import refresh_recurrent_layers
from meshwright.capture.model_copy import copy_sharing
from meshwright.errors import LoadError
from meshwright.torch_compat import TorchDispatchMode, tree_leaves
from meshwright.weights.names import named_weights
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.safetensors_index import read_folder
from meshwright.weights.sources import Computed, Source

Weights = str | os.PathLike[str] | Mapping[str, torch.Tensor]


def stored(module: torch.nn.Module, weights: Weights) -> dict[str, Source]:
    """A source for each of the module's tensors that `weights` holds, under its first name."""
    title = "weights=" if isinstance(weights, Mapping) else os.fspath(weights)
    own = named_weights(module)
    first_names = {id(tensor): name for name, tensor in own.items()}
    every = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    names = {name: first_names[id(tensor)] for name, tensor in every}
    found = _read(weights, own)
    for name, source in found.items():
        if name not in names:
            raise LoadError(f"{title} holds {name}, which the model lacks. Use the weights of this model.")
        if source.shape != tuple(own[names[name]].shape):
            raise LoadError(
                f"{name} has shape {list(source.shape)} in {title} and {list(own[names[name]].shape)} in the "
                "model. Use the weights of this model."
            )
        # Converting would drop the imaginary parts, or take packed codes for values.
        dtype = own[names[name]].dtype
        is_code = source.dtype in (torch.uint16, torch.uint32, torch.uint64) and dtype.is_floating_point
        is_code |= source.dtype.is_floating_point and source.dtype.itemsize == 1 and source.dtype != dtype
        if is_code or (source.dtype.is_complex and not dtype.is_complex):
            raise LoadError(
                f"{name} is {source.dtype} in {title} and {dtype} in the model. Convert it, or use the "
                "weights of this model."
            )
    return {names[name]: source for name, source in found.items()}


def _read(weights: Weights, wanted: Collection[str]) -> Mapping[str, Source]:
    tensors: Any = weights
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser()
        if not path.exists():
            raise LoadError(
                f"weights={str(path)!r} does not exist. Give a safetensors file or folder, or a .pt."
            )
        if path.is_dir():
            return read_folder(path, wanted)
        if path.suffix == ".safetensors":
            return read_header(path)
        try:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception as error:
            raise LoadError(
                f"{path} is damaged, or holds more than tensors and is not run ({type(error).__name__}). "
                "Save the model's state_dict() with safetensors."
            ) from None
    if not isinstance(tensors, Mapping) or not all(
        isinstance(each, torch.Tensor) for each in tensors.values()
    ):
        raise LoadError("weights= must hold a state_dict: tensors under their names, and nothing else.")
    return {name: Computed(tuple(each.shape), each.dtype, each.detach) for name, each in tensors.items()}


def initialized(
    module: torch.nn.Module, init: Callable[..., Any], names: Collection[str]
) -> dict[str, Callable[[], torch.Tensor]]:
    """What makes each of the named tensors, to be called in this order. Only a few are whole at a time.

    `init` takes a module, as `Module.apply` does, or else a name and a tensor to fill.
    """
    weights = named_weights(module)
    required = [each for each in inspect.signature(init).parameters.values() if each.default is each.empty]
    if sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in required) == 2:
        return {name: partial(_filled, init, name, weights[name]) for name in names}
    steps = _Steps(module, init)
    return {name: partial(steps.take, name) for name in steps.order() if name in names}


@torch.no_grad()
def _filled(init: Callable[..., Any], name: str, like: torch.Tensor) -> torch.Tensor:
    tensor = _blank(like)
    with _Blanking():
        result = init(name, tensor)
    return _checked(name, result if isinstance(result, torch.Tensor) else tensor, like)


class _Steps:
    """`module.apply(init)`, with each tensor in memory only from its first use to its last."""

    def __init__(self, module: torch.nn.Module, init: Callable[..., Any]) -> None:
        self._init, self._module = init, copy_sharing(module, ())
        self._blanks = {name: each for name, each in named_weights(self._module).items() if each.is_meta}
        self._places = _places(self._module)
        self._uses = _uses(copy_sharing(module, ()), init)
        self._last = {name: index for index, used in enumerate(self._uses) for name in used}
        self._ready = self._run()

    def order(self) -> list[str]:
        return [name for index, used in enumerate(self._uses) for name in used if self._last[name] == index]

    def take(self, name: str) -> torch.Tensor:
        return _checked(
            name, next(tensor for each, tensor in self._ready if each == name), self._blanks[name]
        )

    def _run(self) -> Iterator[tuple[str, torch.Tensor]]:
        alive: dict[str, torch.Tensor] = {}
        for index, (part, used) in enumerate(zip(_in_order(self._module), self._uses, strict=True)):
            for name in (each for each in used if each not in alive):
                like, blank = self._blanks[name], _blank(self._blanks[name])
                is_parameter = isinstance(like, torch.nn.Parameter)
                alive[name] = self._put(
                    name, torch.nn.Parameter(blank, requires_grad=False) if is_parameter else blank
                )
            refresh_recurrent_layers(part)
            with torch.no_grad(), _Blanking():
                self._init(part)
            for name in used:
                now = (table[key] for table, key in self._places[name])
                alive[name] = self._put(name, next((e for e in now if e is not alive[name]), alive[name]))
                if self._last[name] == index:
                    self._put(name, self._blanks[name])
                    yield name, alive.pop(name)

    def _put(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        for table, key in self._places[name]:
            table[key] = tensor
        return tensor


def _in_order(module: torch.nn.Module) -> list[torch.nn.Module]:
    parts: list[torch.nn.Module] = []
    module.apply(parts.append)
    return parts


def _places(module: torch.nn.Module) -> dict[str, list[tuple[Any, str]]]:
    names, places = {id(each): name for name, each in named_weights(module).items()}, defaultdict(list)
    for part in module.modules():
        for table in torch_compat.weight_tables(part):
            for key, tensor in table.items():
                if tensor is not None:
                    places[names[id(tensor)]].append((table, key))
    return places


def _uses(module: torch.nn.Module, init: Callable[..., Any]) -> list[list[str]]:
    """For each part: its own tensors, and those of others that `init` touches in a dry run on `meta`."""
    blanks = {name: each for name, each in named_weights(module).items() if each.is_meta}
    names = {tensor.untyped_storage(): name for name, tensor in blanks.items()}
    uses, places = list[list[str]](), _places(module)

    def note(leaves: Any) -> None:
        memories = (each.untyped_storage() for each in leaves if isinstance(each, torch.Tensor))
        uses[-1] = list(dict.fromkeys([*uses[-1], *(names[each] for each in memories if each in names)]))

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            note(tree_leaves((args, kwargs)))
            return operator(*args, **kwargs or {})

    for part, own in [
        (each, [own for table in torch_compat.weight_tables(each) for own in table.values()])
        for each in _in_order(module)
    ]:
        uses.append([])
        note(own)
        # An error of the function's own comes again in the real run.
        with torch.random.fork_rng([]), torch.no_grad(), contextlib.suppress(Exception), Noting():  # type: ignore[no-untyped-call]
            init(part)
        for name in uses[-1]:  # it may have put real tensors in their place
            for table, key in places[name]:
                table[key] = blanks[name]
    return uses


class _Blanking(TorchFunctionMode):
    """For an `init` that begins with `to_empty`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.copy_(_blank(result)) if function in (torch.empty, torch.empty_like) else result


def _blank(like: torch.Tensor) -> torch.Tensor:
    """Full of a value that nobody would choose."""
    tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    tensor.view(-1).view(torch.uint8).fill_(0xFF if like.is_floating_point() or like.is_complex() else 0xA5)
    return tensor


def _checked(name: str, tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if tensor.shape != like.shape:
        raise LoadError(f"init= gave {name} the shape {list(tensor.shape)}, not {list(like.shape)}.")
    if tensor.is_meta:
        is_blank = True
    elif tensor.is_floating_point() or tensor.is_complex():
        is_blank = bool(tensor.isnan().any())
    else:
        is_blank = tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == 0xA5).all())
    if is_blank:
        raise LoadError(
            f"init= left {name} without a value. Fill every parameter and buffer that is on `meta`."
        )
    return tensor.detach()
