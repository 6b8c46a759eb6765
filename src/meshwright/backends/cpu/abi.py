"""The structs and constants of the code in c/."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from ctypes import CDLL, Structure, c_double, c_int, c_int64, c_void_p
from typing import Protocol

from meshwright.distributed.shm import Board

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
    _fields_ = (("run", c_void_p), ("number", c_double), ("board", c_void_p), ("tensors", c_void_p * 5))


class Coarse(Structure):
    _fields_ = (
        ("w", c_void_p),
        *((name, c_int64) for name in ("dtype", "n", "k", "stride")),
        *((name, c_void_p) for name in ("bias", "codes", "steps", "errors")),
    )


def declare(library: CDLL) -> None:
    library.mw_play.argtypes = (c_void_p, c_void_p, c_int64, c_int)
    library.mw_coarsen.argtypes = (c_void_p, c_int)
    library.mw_shortlist.argtypes = (c_void_p, c_void_p, c_void_p, c_int64, c_int64, c_int)
    library.mw_shortlist.restype = c_int64


class Meetings(Protocol):
    """The shared memory of the ranks along one axis."""

    board: Board

    def receive(self, heard: int) -> None:
        """Ends a meeting in which this rank has `heard` from that many peers."""
