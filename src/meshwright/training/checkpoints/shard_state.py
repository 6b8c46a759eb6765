"""Optimizer state that fits only the shard it was computed on, such as 8-bit codes with a scale per block.

It is stored as it is, with its tensors in the rank's file. A tensor subclass is stored as its class's name
and its parts. Only a subclass that the program has imported is rebuilt, so a file cannot choose code to run.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from meshwright import torch_compat
from meshwright.errors import LoadError
from meshwright.sharding.op import from_name, name_of
from meshwright.training.checkpoints import typed_json
from meshwright.weights.safetensors_file import Stored


def is_plain(tensor: Tensor) -> bool:
    """The state of a shard may inherit a class of ours from it, which adds nothing to its values."""
    return type(tensor) in (Tensor, torch.nn.Parameter) or type(tensor).__module__.startswith("meshwright.")


def values_of(tensor: Tensor) -> Tensor:
    with torch_compat.without_subclass_overrides():
        return tensor.detach().to_dense().as_subclass(Tensor)


def encode(state: Any, name: str, device: torch.device, tensors: dict[str, Tensor]) -> Any:
    """Adds to `tensors` what the result refers to. `name` and `device` are the parameter's."""

    def special(item: Any, path: str) -> Any:
        if isinstance(item, torch.Size):
            return {"size": list(item)}
        if not isinstance(item, Tensor):
            return None
        if is_plain(item):
            tensors[key := f"shard/{name}/{len(tensors)}"] = values_of(item)
            return {"stored": [key, name_of(item.dtype), list(item.shape), item.device != device]}
        form, parts = _taken_apart(item, path)
        return {"subclass": [_title(type(item)), form, typed_json.encode(parts, path, special)]}

    return typed_json.encode(state, f"optimizer.state[{name}]", special)


def decode(data: Any, device: torch.device, file: Mapping[str, Stored]) -> Any:
    def special(kind: str, contents: Any) -> Any:
        if kind == "size":
            return torch.Size(contents)
        if kind == "stored":
            key, dtype, shape, is_on_host = contents
            tensor = dataclasses.replace(file[key], shape=tuple(shape), dtype=from_name(dtype)).read({})
            return tensor if is_on_host else tensor.to(device)
        title, form, parts = contents
        return _put_together(_imported(title), form, typed_json.decode(parts, special), device)

    return typed_json.decode(data, special)


def _taken_apart(tensor: Any, path: str) -> tuple[str, list[Any]]:
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: getattr(tensor, name) for name in names}
        return "flattened", [inner, context, tensor.shape, tensor.stride()]
    if any(vars(each).get("__slots__") for each in type(tensor).__mro__):
        raise LoadError(
            f"{path} is a {_title(type(tensor))}, whose __slots__ a checkpoint cannot hold. Give the class "
            "__tensor_flatten__ and __tensor_unflatten__, or save without the optimizer."
        )
    with torch_compat.without_subclass_overrides():
        if tensor.data_ptr() == 0 and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return "wrapper", [vars(tensor), tensor.shape, tensor.stride(), tensor.dtype]
    with torch_compat.without_torch_dispatch():
        return "values", [vars(tensor), values_of(tensor)]


def _put_together(kind: Any, form: str, parts: list[Any], device: torch.device) -> Any:
    if form == "flattened":
        return kind.__tensor_unflatten__(*parts)
    if form == "wrapper":
        attributes, shape, strides, dtype = parts
        tensor = torch_compat.make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    else:
        attributes, values = parts
        tensor = torch_compat.make_subclass(kind, values)
    vars(tensor).update(attributes)
    return tensor


def _title(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _imported(title: str) -> type:
    def subclasses(kind: type) -> Iterator[type]:
        direct: list[type] = kind.__subclasses__()
        for each in direct:
            yield each
            yield from subclasses(each)

    # A class that was defined again, as in a notebook, comes after its earlier self.
    if found := [each for each in subclasses(Tensor) if _title(each) == title]:
        return found[-1]
    raise LoadError(
        f"The optimizer's saved state holds a {title}, and this program has no such class of tensors. Import "
        "it before load, in the version that saved it. To load only the weights, leave the optimizer out."
    )
