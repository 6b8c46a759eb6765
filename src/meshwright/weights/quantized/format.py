"""What the readers of quantized checkpoints share."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import msgspec
import numpy as np
import torch

from meshwright.errors import LoadError
from meshwright.quantization.encoding import Encoding
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.matrix import Indices
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Unread(Exception):
    """Its text names a scheme that has no reader."""


class Tensors:
    """The stored tensors of a checkpoint, from which a reader takes those that it makes weights of."""

    def __init__(self, name: str, stored: Mapping[str, Source]) -> None:
        self.name, self.left = name, dict(stored)

    def stems(self, suffix: str) -> list[str]:
        return [key.removesuffix(suffix) for key in self.left if key.endswith(suffix)]

    def take(self, key: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int | None]) -> Source:
        """It must have one of the `shapes`, if any are given. None stands for any size but 0."""
        if key not in self.left:
            raise self.mismatch(f"it has no {key}")
        source = self.left.pop(key)
        if source.dtype not in dtypes:
            raise self.mismatch(f"{key} is stored as {source.dtype}, and not as {next(iter(dtypes))}")
        if shapes and not any(_fits(source.shape, shape) for shape in shapes):
            wanted = ", ".join("any" if size is None else str(size) for size in shapes[0])
            raise self.mismatch(f"{key} has shape {list(source.shape)}, and the config needs [{wanted}]")
        return source

    def mismatch(self, detail: str) -> LoadError:
        return LoadError(
            f"The weights of {self.name} do not match its quantization_config: {detail}. Use the files of "
            "one model, or download them again."
        )


class Format(msgspec.Struct):
    """The fields are those of a `quantization_config`. Making one raises `Unread` for what it cannot read."""

    def weights(self, tensors: Tensors) -> Iterator[tuple[str, QuantizedSource]]:
        """Each under the name that the dense weight would have."""
        raise NotImplementedError

    def encoding_of(self, layer: Layer) -> Encoding | None:
        """What the format's library does to this layer."""
        raise NotImplementedError


def is_listed(path: str, patterns: Iterable[str] | None) -> bool:
    """As transformers reads its lists of the modules to leave alone."""
    return any(
        path.endswith(each) or re.match(rf"(?:{each})(?:(?<=\.)|(?=\.|$))", path) for each in patterns or ()
    )


def stored_groups(indices: Source | None, group: int, name: str) -> Indices | None:
    """From the `g_idx` of a checkpoint with act-order."""
    if indices is None:
        return None
    found = indices.read({}).long().numpy()
    usual = np.arange(len(found)) // group
    if found.min() < 0 or found.max() > usual[-1]:
        raise LoadError(
            f"The g_idx of {name} names a group that it lacks, so its file is damaged. Download it again."
        )
    return None if np.array_equal(found, usual) else found


def _fits(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(
        size > 0 if each is None else size == each for size, each in zip(shape, wanted, strict=True)
    )
