"""Reads parts of the tensors in a safetensors file.

The library checks the file. The bytes are fetched with plain reads, because mapping the file would count
every page that a rank touches, with the neighbours' columns on it, as that rank's memory.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors
import torch

from meshwright.backends.streams import mapped_bytes
from meshwright.capture.graph import bytes_of
from meshwright.errors import LoadError
from meshwright.weights.mapping import mapped
from meshwright.weights.sources import Selection, Source
from meshwright.weights.staging import staging

_BLOCK_BYTES = 1 << 22
_DEVICE_BLOCK_BYTES = 1 << 24
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


@dataclass
class Stored(Source):
    shape: tuple[int, ...]
    dtype: torch.dtype
    path: Path
    offset: int

    def read(self, selection: Selection) -> torch.Tensor:
        result = torch.empty(self.shape_of(selection), dtype=self.dtype, device="cpu")
        if result.numel():
            with self._reader(selection) as read:
                read(result)
        return result

    def load(self, selection: Selection, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Converts or moves a block at a time, so that no second copy of the shard is ever held."""
        shape = self.shape_of(selection)
        is_as_stored = (device.type, dtype) == ("cpu", self.dtype)
        is_one_piece = set(selection) <= {0} and len(selection.get(0, [0])) == 1
        if is_as_stored and is_one_piece and self.offset % dtype.itemsize == 0:
            memory = mapped(self.path, *self._byte_ranges(selection)[0])
            if memory is not None:
                return memory.view(dtype).view(shape).detach()
        if is_as_stored or not shape or 0 in shape:
            return super().load(selection, device, dtype)
        result = torch.empty(shape, dtype=dtype, device=device)
        block_bytes = _BLOCK_BYTES if device.type == "cpu" else _DEVICE_BLOCK_BYTES
        stored_bytes = result.numel() * self.dtype.itemsize
        with self._reader(selection) as read:
            if stored_bytes <= block_bytes:  # one block has nothing to overlap with
                read(block := mapped_bytes(stored_bytes).view(self.dtype).view(shape))
                return result.copy_(block)
            with staging(device, block_bytes) as stage:
                stage.fill(result, self.dtype, read)
        return result

    @contextlib.contextmanager
    def _reader(self, selection: Selection) -> Iterator[Callable[[torch.Tensor], None]]:
        """A function that fills a contiguous host tensor with the selection's next bytes."""
        ranges, position, left = iter(self._byte_ranges(selection)), 0, 0

        def read(block: torch.Tensor) -> None:
            nonlocal position, left
            memory = memoryview(bytes_of(block))
            while memory:
                while not left:
                    position, left = next(ranges)
                count = os.preadv(file.fileno(), [memory[:left]], position)
                if count == 0:
                    raise LoadError(f"{self.path} was cut short while it was being read. Try again.")
                memory, position, left = memory[count:], position + count, left - count

        with open(self.path, "rb", buffering=0) as file:
            yield read

    def _byte_ranges(self, selection: Selection) -> list[tuple[int, int]]:
        """In the order of the result. Everything after the last selected dim is contiguous."""
        strides = [math.prod(self.shape[dim + 1 :]) * self.dtype.itemsize for dim in range(len(self.shape))]
        if not selection:
            return [(self.offset, math.prod(self.shape) * self.dtype.itemsize)]
        last, rows = max(selection), np.array([self.offset])
        for dim in range(last):
            runs = selection.get(dim, [(0, self.shape[dim])])
            indices = np.concatenate([np.arange(start, start + length) for start, length in runs])
            rows = np.add.outer(rows, indices * strides[dim]).ravel()
        step = strides[last]
        return [
            (row + start * step, length * step) for row in rows.tolist() for start, length in selection[last]
        ]


def read_header(path: Path) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(path, "numpy"), open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except safetensors.SafetensorError as error:
        raise LoadError(
            f"The weight file {path} is truncated or damaged ({error}). Delete it and download or copy it "
            "again."
        ) from None
    except OSError as error:
        raise LoadError(f"The weight file {path} cannot be read: {error.strerror or error}.") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise LoadError(
                f"{name} in {path} is stored as {entry['dtype']}, which Meshwright does not read. Save it as "
                f"one of {', '.join(_DTYPES)}."
            )
    return {
        name: Stored(
            tuple(entry["shape"]), _DTYPES[entry["dtype"]], path, 8 + length + entry["data_offsets"][0]
        )
        for name, entry in header.items()
    }


def quantized(evidence: str) -> LoadError:
    return LoadError(
        f"This checkpoint is quantized ({evidence}), and no quantization_config says how. Use the "
        "config.json and the safetensors files that were saved together, or the unquantized model."
    )


def holds_codes(source: Source) -> bool:
    """Whether its numbers are those of a quantized weight, if the weight is one of floats."""
    return not (source.dtype.is_floating_point or source.dtype.is_complex) or source.dtype.itemsize == 1
