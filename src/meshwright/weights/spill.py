"""Whole tensors that wait to be saved. Those for which the host's memory is too small wait in a file."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import torch

from meshwright import devices
from meshwright.capture.graph import bytes_of

_SHARE_OF_MEMORY = 0.25
"""Of what is free. The library that saves may make copies of its own."""


@dataclass
class _Spill:
    folder: Path
    room_bytes: float


_current: ContextVar[_Spill | None] = ContextVar("spill", default=None)


@contextlib.contextmanager
def spilling_to(folder: str | os.PathLike[str]) -> Iterator[None]:
    """The files go to the disk that will hold `folder`, without a name, and end with their tensors."""
    target = Path(folder).expanduser().absolute()
    home = next(each for each in (target, *target.parents) if each.is_dir())
    token = _current.set(_Spill(home, _SHARE_OF_MEMORY * devices.host_memory_available()))
    try:
        yield
    finally:
        _current.reset(token)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    copy, spill = tensor.to("cpu", copy=True), _current.get()
    if spill is None or type(copy) is not torch.Tensor or not copy.numel():
        return copy
    if copy.nbytes <= spill.room_bytes:
        spill.room_bytes -= copy.nbytes
        return copy
    # The other ranks wait for the next gather, so a full disk is left for the writer to report.
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=spill.folder, prefix=".") as file:
        file.write(bytes_of(copy).data)
        file.flush()
        return torch.from_file(file.name, shared=True, size=copy.numel(), dtype=copy.dtype).view(copy.shape)
    return copy
