"""Reads parts of the tensors in a file of `torch.save`, without running anything that it holds."""

from __future__ import annotations

import struct
import sys
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright.errors import LoadError
from meshwright.weights.safetensors_file import Stored, quantized
from meshwright.weights.sources import Computed, Source

_LOCAL_HEADER = struct.Struct("<26xHH")
"""Of a zip file's record. It ends with the lengths of the name and of the padding, which the data follows."""


def read_torch_file(path: Path) -> dict[str, Source]:
    """A contiguous tensor is read from its place in the file, as from safetensors. The others are mapped."""
    try:
        is_mappable = _is_mappable(path)
        tensors = torch.load(path, "cpu", weights_only=True, mmap=is_mappable)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise LoadError(f"The weight file {path} cannot be read: {error.strerror}.") from None
    except Exception as error:
        raise LoadError(
            f"The weight file {path} is damaged, or holds more than tensors and is not run "
            f"({type(error).__name__}). Download it again, or save the model's state_dict() with safetensors."
        ) from None
    if not isinstance(tensors, Mapping) or not any(isinstance(e, torch.Tensor) for e in tensors.values()):
        raise LoadError(f"{path} is not a state_dict, with tensors under their names. Use save_pretrained.")
    tensors = {str(name): each for name, each in tensors.items() if isinstance(each, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1):
            raise quantized(f"{name} in {path.name} is stored as {tensor.dtype}")
        if tensor.is_meta or tensor.layout != torch.strided:
            raise LoadError(f"{name} in {path} is sparse or has no values. Save the model's whole weights.")
    if not is_mappable:
        warnings.warn(
            f"{path} is compressed or in the format of torch before 1.6, so every rank reads all of it. To "
            "spare that memory, load it once with transformers and use save_pretrained.",
            stacklevel=1,
        )
    start = _start_of_mapping(path, tensors.values()) if is_mappable else None
    return {name: _source(tensor, path, start) for name, tensor in tensors.items()}


def _source(tensor: Any, path: Path, start: int | None) -> Source:
    if (
        start is None
        or not (tensor.numel() and tensor.is_contiguous())
        or tensor.is_conj()
        or tensor.is_neg()
    ):
        return Computed(tuple(tensor.shape), tensor.dtype, tensor.detach)
    return Stored(tuple(tensor.shape), tensor.dtype, path, tensor.data_ptr() - start)


def _start_of_mapping(path: Path, tensors: Iterable[torch.Tensor]) -> int | None:
    """The address at which torch has mapped the file, if the storages lie just as its records do."""
    storages = {
        (each.data_ptr(), each.nbytes()) for each in (t.untyped_storage() for t in tensors) if each.nbytes()
    }
    records = set()
    with open(path, "rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.file_size and entry.filename.split("/")[-2:-1] == ["data"]:
                file.seek(entry.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                records.add((entry.header_offset + _LOCAL_HEADER.size + sum(lengths), entry.file_size))
    if not (storages and records):
        return None
    start = min(storages)[0] - min(records)[0]
    return start if storages == {(start + offset, size) for offset, size in records} else None


def _is_mappable(path: Path) -> bool:
    """Whether the file holds each tensor's bytes as they lie in memory."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        orders = {archive.read(each).decode() for each in entries if each.filename.endswith("/byteorder")}
    return orders <= {sys.byteorder} and all(each.compress_type == zipfile.ZIP_STORED for each in entries)
