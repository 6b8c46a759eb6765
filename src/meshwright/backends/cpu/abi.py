"""The structs and constants of the code in c/."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from ctypes import CDLL, Structure, c_double, c_int, c_int64, c_void_p
from typing import Protocol

import torch

from meshwright.backends.tensor_types import PLAIN_TYPES
from meshwright.distributed.shm import Mailbox

DIMS = 4
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = {
    dtype: code for code, dtype in enumerate((*FLOATS, torch.bool, torch.int8, torch.int32, torch.int64))
}
DONE, NO_MEMORY, BAD_ID, BAD_PAGE, WAITING, FOR_LIBRARY, PAUSED = range(7)
TENSOR_WORDS = 2 + 2 * DIMS
_TENSOR = struct.Struct(f"{TENSOR_WORDS}q")
TENSOR_BYTES = _TENSOR.size
MATRIX, PRODUCT = struct.Struct("4q"), struct.Struct("21q")
QUANTIZED_ARRAYS = (
    "codes",
    "high",
    "scales",
    "zeros",
    "subscales",
    "minima",
    "levels",
    "groups",
    "blocks",
    "order",
)
QUANTIZED_KINDS = ("four bits", "codebook", "five bits", "six bits", "eight bits", "e4m3")


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether C finds its values at its address."""
    is_plain = type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided
    return (
        is_plain and tensor.is_cpu and not tensor.is_neg() and (tensor.data_ptr() != 0 or not tensor.numel())
    )


def describe(table: memoryview, row: int, tensor: torch.Tensor) -> None:
    """Writes one `Tensor` of an array of them."""
    ones = (1,) * (DIMS - tensor.ndim)
    shape, strides = (*ones, *tensor.shape), (*ones, *tensor.stride())
    _TENSOR.pack_into(table, row * TENSOR_BYTES, tensor.data_ptr(), DTYPES[tensor.dtype], *shape, *strides)


def described_at(address: int) -> torch.Tensor:
    """A view of the memory that a `Tensor` describes. It must have elements."""
    start, code, *sizes = _TENSOR.unpack(ctypes.string_at(address, TENSOR_BYTES))
    dtype, shape, strides = FLOATS[code], sizes[:DIMS], sizes[DIMS:]
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(start)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


def matrix(tensor: torch.Tensor | None) -> Sequence[int]:
    """The fields of a `Matrix`."""
    return (0,) * 4 if tensor is None else (tensor.data_ptr(), DTYPES[tensor.dtype], *tensor.stride())


class Machine(Structure):
    _fields_ = tuple((name, c_int64) for name in ("position", "threads", "is_resumed", "progress"))


class Instruction(Structure):
    _fields_ = (
        ("run", c_void_p),
        ("numbers", c_double * 2),
        ("mailbox", c_void_p),
        ("tensors", c_void_p * 12),
    )


class Coarse(Structure):
    _fields_ = (
        ("w", c_void_p),
        *((name, c_int64) for name in ("dtype", "n", "k", "stride")),
        *((name, c_void_p) for name in ("bias", "codes", "steps", "errors")),
    )


def declare(library: CDLL) -> None:
    library.mw_run.argtypes = (c_void_p, c_void_p, c_int64)
    library.mw_multiply.argtypes = (c_void_p, c_int64)
    if hasattr(library, "mw_multiply_quantized"):
        library.mw_multiply_quantized.argtypes = (c_void_p, c_void_p, c_int64, c_int64)
    library.mw_dequantize.argtypes = (c_void_p, c_void_p, c_int64, c_int64, c_int64, c_int64)
    library.mw_coarsen.argtypes = (c_void_p, c_int)
    library.mw_topk.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int)
    library.mw_topk.restype = c_int64


class SharedSegment(Protocol):
    """The shared memory of the ranks along one axis."""

    mailbox: Mailbox

    def receive(self, heard: int) -> None:
        """Ends a barrier in which this rank has `heard` from that many peers."""
