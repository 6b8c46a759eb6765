"""Reads parts of the tensors in a file of `torch.save`, without running anything that it holds."""

from __future__ import annotations

import sys
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.errors import LoadError
from meshwright.weights.safetensors_file import Stored, quantized
from meshwright.weights.sources import Computed, Source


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
    offsets = torch_compat.storage_offsets(path) if is_mappable else {}
    return {name: _source(tensor, path, offsets.get(name)) for name, tensor in tensors.items()}


def _source(tensor: Any, path: Path, offset: int | None) -> Source:
    if offset is None or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return Computed(tuple(tensor.shape), tensor.dtype, tensor.detach)
    return Stored(tuple(tensor.shape), tensor.dtype, path, offset + tensor.storage_offset() * tensor.itemsize)


def _is_mappable(path: Path) -> bool:
    """Whether the file holds each tensor's bytes as they lie in memory."""
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        orders = {archive.read(each).decode() for each in entries if each.filename.endswith("/byteorder")}
    return orders <= {sys.byteorder} and all(each.compress_type == zipfile.ZIP_STORED for each in entries)
