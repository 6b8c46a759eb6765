"""Collects the kernels of one operator, with the casts and changes of format that a chip needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from meshwright.devices.ascend import layouts
from meshwright.kernels.descriptor import Kernel, Slot, Tensor
from meshwright.sharding.op import Value

DTYPE_IDS = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7}
DTYPE_IDS |= {"uint32": 8, "int64": 9, "uint64": 10, "bool": 12, "bfloat16": 27}
_FROM_THE_A2_ON = ("ascend910b", "ascend910_93")


class NoKernel(Exception):
    """Its message is the reason."""


def tensor_of(value: Value | Sequence[int], dtype: str = "", format: str = "ND") -> Tensor:
    """To TBE a scalar has the shape [1]."""
    shape: Any = value
    if isinstance(value, Value):
        shape, dtype = value.shape, dtype or value.dtype
    return Tensor.plain(tuple(shape) or (1,), dtype, format)


def constant(name: str, numbers: Sequence[int]) -> Tensor:
    return Tensor.plain((len(numbers),), "int64", const_value=tuple(numbers), name=name)


def stored_as(tensor: Tensor, format: str) -> Tensor:
    origin = None if format == layouts.NZ else tensor.ori_format
    return tensor.replace(
        format=format, shape=layouts.stored_shape(tensor.shape, tensor.dtype, format, origin)
    )


@dataclass
class Emitter:
    family: str
    """Of the chip, as the operator library names it."""
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def is_recent(self) -> bool:
        """Earlier chips have no bfloat16, and multiply float16 matrices only as NZ."""
        return self.family in _FROM_THE_A2_ON

    def emit(
        self,
        operator: str,
        inputs: Sequence[Tensor | Slot | None],
        *outputs: Tensor,
        **attributes: Any,
    ) -> Tensor:
        """Gives the first output."""
        slots = tuple(each if isinstance(each, tuple) else (each,) for each in inputs)
        kernel = Kernel(operator, slots, tuple((each,) for each in outputs), tuple(attributes.items()))
        for tensor in kernel.tensors():
            self._require(tensor.dtype)
        self.kernels.append(kernel)
        return outputs[0]

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        self._require(dtype)
        return self.emit("Cast", [tensor], tensor.replace(dtype=dtype), dst_type=DTYPE_IDS[dtype])

    def operand(self, given: Any, dtype: str) -> Tensor:
        """A tensor or a number as a tensor of `dtype`."""
        return self.cast(tensor_of(given), dtype) if isinstance(given, Value) else tensor_of((), dtype)

    def convert(self, source: Tensor, target: Tensor, groups: int = 1) -> Tensor:
        formats = {"src_format": source.format, "dst_format": target.format}
        return self.emit("TransData", [source], target, **formats, groups=groups)

    def packed(self, tensor: Tensor, format: str) -> Tensor:
        self._require(tensor.dtype)
        return self.convert(tensor, stored_as(tensor, format))

    def _require(self, dtype: str) -> None:
        if dtype not in DTYPE_IDS or (dtype == "bfloat16" and not self.is_recent):
            raise NoKernel(f"this chip's AI cores do not compute in {dtype}")
