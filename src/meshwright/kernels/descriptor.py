"""What a kernel is: an operator at fixed shapes, formats, dtypes and attributes."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

PARAM_TYPES = ("required", "optional", "dynamic")
_NAMING = 1
"""Part of every name. Raise it when the same fields come to mean another kernel."""


class Tensor(msgspec.Struct, frozen=True, kw_only=True):
    shape: tuple[int, ...]
    """As stored, so in blocks under a private format."""
    ori_shape: tuple[int, ...]
    format: str
    ori_format: str
    dtype: str
    param_type: str = "required"
    const_value: tuple[int | float, ...] | None = None
    """The elements of an input that the kernel is built for, such as the axes of a sum."""
    range: tuple[tuple[int, int], ...] | None = None
    """The bounds of each dim, where some are not fixed."""
    name: str = ""
    """The parameter's, which is no part of the kernel's identity."""

    @classmethod
    def plain(cls, shape: tuple[int, ...], dtype: str, format: str = "ND", **fields: Any) -> Tensor:
        return cls(shape=shape, ori_shape=shape, format=format, ori_format=format, dtype=dtype, **fields)

    def replace(self, **changes: Any) -> Tensor:
        return msgspec.structs.replace(self, **changes)

    def __str__(self) -> str:
        if self.const_value is not None:
            return str(list(self.const_value))
        layout = "" if self.format == self.ori_format else f" as {self.format}"
        return f"{self.dtype}{list(self.ori_shape)}{layout}"


Slot: TypeAlias = tuple[Tensor | None, ...]
"""What one parameter is given: a tensor, None for an absent one, or any number for a dynamic one."""


class Kernel(msgspec.Struct, frozen=True, dict=True):
    operator: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attributes: tuple[tuple[str, Any], ...] = ()
    """Names and JSON values, in the order of the call."""

    @functools.cached_property
    def name(self) -> str:
        """The same for equal kernels, on every rank, machine and run. It is safe as a file's name."""
        sides = [[list(map(_identity, slot)) for slot in side] for side in (self.inputs, self.outputs)]
        text = json.dumps([_NAMING, self.operator, *sides, self.attributes], sort_keys=True)
        label = re.sub(r"[^A-Za-z0-9]+", "_", self.operator)[:64]
        return f"{label}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for slot in (*self.inputs, *self.outputs) for tensor in slot if tensor is not None)

    def to_json(self) -> dict[str, Any]:
        fields = msgspec.to_builtins(self) | {"attributes": dict(self.attributes)}
        return {"name": self.name, **fields}

    def signature(self) -> str:
        inputs, outputs = (", ".join(map(_spell, side)) for side in (self.inputs, self.outputs))
        attributes = "".join(f", {name}={json.dumps(value)}" for name, value in self.attributes)
        return f"({(inputs + attributes).removeprefix(', ')}) -> {outputs}"


def is_tuple(slot: Slot) -> bool:
    """Whether an operator's function gets the slot as a tuple."""
    return len(slot) != 1 or (slot[0] is not None and slot[0].param_type == "dynamic")


def _identity(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    layout = (tensor.shape, tensor.ori_shape, tensor.format, tensor.ori_format)
    return [*layout, tensor.dtype, tensor.param_type, tensor.const_value, tensor.range]


def _spell(slot: Slot) -> str:
    tensors = ", ".join(map(str, slot))
    return f"({tensors})" if is_tuple(slot) else tensors
