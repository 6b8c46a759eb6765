"""Plain Python data as JSON, with the types that JSON would lose. Decoding runs nothing that it names."""

from __future__ import annotations

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from meshwright.capture.graph import Literal
from meshwright.errors import LoadError
from meshwright.sharding.op import Value, from_name, name_of

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def encode(item: Any, path: str, special: Callable[[Any, str], Any] | None = None) -> Any:
    """All but JSON's own scalars and lists becomes `{kind: contents}`. `special` may add kinds."""
    if special and (encoded := special(item, path)):
        return encoded
    if isinstance(item, np.generic):
        item = item.item()
    if item is None or type(item) in (bool, int, str):
        return item
    if isinstance(item, float):
        return float(item) if math.isfinite(item) else {"float": str(item)}
    if isinstance(item, bytes):
        return {"bytes": base64.b64encode(item).decode()}
    if isinstance(item, torch.dtype | torch.device):
        return {"dtype": name_of(item)} if isinstance(item, torch.dtype) else {"device": str(item)}
    if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
        return {"array": encode(torch.from_numpy(item.copy()), path)}
    if isinstance(item, torch.Tensor):
        literal = Literal.of("", item.to_dense())
        return {"tensor": [literal.value.dtype, list(item.shape), encode(literal.data, path)]}
    if isinstance(item, dict):
        kind = next(name for name, each in _MAPPINGS.items() if isinstance(item, each))
        pairs = item.items()
        return {kind: [[encode(key, path), encode(each, f"{path}[{key!r}]", special)] for key, each in pairs]}
    if isinstance(item, list | tuple | set | frozenset):
        items = [encode(each, f"{path}[{index}]", special) for index, each in enumerate(item)]
        return next(({name: items} for name, each in _COLLECTIONS.items() if isinstance(item, each)), items)
    raise LoadError(
        f"{path} is a {type(item).__name__}, which a checkpoint cannot hold. Use numbers, text, tensors, "
        "lists and dicts; of an object, pass its state_dict()."
    )


def decode(data: Any, special: Callable[[str, Any], Any] | None = None) -> Any:
    if isinstance(data, list):
        return [decode(each, special) for each in data]
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decode(key): decode(each, special) for key, each in contents})
    if kind == "tensor":
        dtype, shape, values = contents
        return Literal(Value("", tuple(shape), dtype), decode(values)).tensor()
    if kind == "array":
        return decode(contents).numpy()
    if kind in ("float", "bytes"):
        return float(contents) if kind == "float" else base64.b64decode(contents)
    if kind in ("dtype", "device"):
        return from_name(contents) if kind == "dtype" else torch.device(contents)
    if special and kind not in _COLLECTIONS:
        return special(kind, contents)
    return _COLLECTIONS[kind](decode(contents, special))
