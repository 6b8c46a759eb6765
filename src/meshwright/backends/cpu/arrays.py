"""The float32 arrays between the interpreter's instructions. Their sizes may depend on the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshwright.sharding.sizes import Scalar, Shape, Size, apply, product


@dataclass(frozen=True, eq=False)
class Buffer:
    size: Size
    number: Scalar | None = None
    """What a constant holds."""


@dataclass(frozen=True, eq=False)
class Array:
    """A view of a buffer. Offsets and strides count elements."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Size = 0

    @staticmethod
    def empty(shape: Shape) -> Array:
        return Array(Buffer(product(*shape)), shape, _dense_strides(shape))

    @staticmethod
    def constant(number: Scalar) -> Array:
        return Array(Buffer(1, number), (), ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_dense(self) -> bool:
        """In every call."""
        dims = zip(self.shape, self.strides, _dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in dims)

    def reshaped(self, shape: Shape) -> Array:
        assert self.is_dense
        return replace(self, shape=shape, strides=_dense_strides(shape))

    def permuted(self, dims: Sequence[int]) -> Array:
        shape, strides = (tuple(each[dim] for dim in dims) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def expanded(self, shape: Shape) -> Array:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.ndim), *own))

    def narrowed(self, dim: int, start: Size, length: Size, step: Size = 1) -> Array:
        shape, strides = list(self.shape), list(self.strides)
        offset = apply("add", self.offset, product(start, strides[dim]))
        shape[dim], strides[dim] = length, product(strides[dim], step)
        return Array(self.buffer, tuple(shape), tuple(strides), offset)


def _dense_strides(shape: Shape) -> Shape:
    return tuple(product(*shape[dim + 1 :]) for dim in range(len(shape)))
