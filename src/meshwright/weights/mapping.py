"""Weights that stay in their file's pages, which are ready at once where new memory has to be filled."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import torch

_FEWEST_BYTES = 1 << 16
_is_wanted: ContextVar[bool] = ContextVar("maps_files", default=False)


@contextlib.contextmanager
def mapping_files() -> Iterator[None]:
    """Only for a short-lived process: its weights would change with a file that is overwritten in place."""
    token = _is_wanted.set(sys.platform == "linux")
    try:
        yield
    finally:
        _is_wanted.reset(token)


def mapped(path: Path, offset: int, nbytes: int) -> torch.Tensor | None:
    """These bytes of the file, if that is wanted and possible. Writing to them leaves the file as it is."""
    if not _is_wanted.get() or nbytes < _FEWEST_BYTES:
        return None
    # Python's own mmap would keep a descriptor open for each weight.
    libc, before = ctypes.CDLL(None), offset % mmap.PAGESIZE
    libc.mmap.restype = ctypes.c_ssize_t
    length, start = ctypes.c_size_t(before + nbytes), ctypes.c_int64(offset - before)
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < offset + nbytes:
            return None
        address = libc.mmap(
            None, length, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno(), start
        )
    if address == -1:
        return None
    libc.madvise(ctypes.c_void_p(address), length, mmap.MADV_WILLNEED)
    memory = (ctypes.c_char * nbytes).from_address(address + before)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return torch.frombuffer(memory, dtype=torch.uint8)
