"""The structs and constants of the code in c/."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from ctypes import CDLL, Structure, c_double, c_int, c_int64, c_void_p
from typing import Protocol

from meshwright.distributed.shm import Mailbox

DIMS = 4
DTYPES = {"float32": 0, "bfloat16": 1, "bool": 2}
DONE, WAITING, NO_MEMORY = range(3)
_TENSOR = struct.Struct(f"Pq{DIMS}q{DIMS}q")
TENSOR_BYTES = _TENSOR.size


def describe(
    table: memoryview, row: int, address: int, dtype: str, shape: Sequence[int], strides: Sequence[int]
) -> None:
    """Writes one `Tensor` of an array of them."""
    ones = (1,) * (DIMS - len(shape))
    _TENSOR.pack_into(table, row * TENSOR_BYTES, address, DTYPES[dtype], *ones, *shape, *ones, *strides)


class Instruction(Structure):
    _fields_ = (("run", c_void_p), ("number", c_double), ("mailbox", c_void_p), ("tensors", c_void_p * 5))


class Coarse(Structure):
    _fields_ = (
        ("w", c_void_p),
        *((name, c_int64) for name in ("dtype", "n", "k", "stride")),
        *((name, c_void_p) for name in ("bias", "codes", "steps", "errors")),
    )


def declare(library: CDLL) -> None:
    library.mw_run.argtypes = (c_void_p, c_void_p, c_int64, c_int)
    library.mw_coarsen.argtypes = (c_void_p, c_int)
    library.mw_topk.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int)
    library.mw_topk.restype = c_int64


class SharedSegment(Protocol):
    """The shared memory of the ranks along one axis."""

    mailbox: Mailbox

    def receive(self, heard: int) -> None:
        """Ends a barrier in which this rank has `heard` from that many peers."""
