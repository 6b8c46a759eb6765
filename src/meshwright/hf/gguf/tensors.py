"""A file's tensors, each of which must be taken once, in the shape that the metadata implies."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from pathlib import Path

import torch

from meshwright.errors import LoadError
from meshwright.hf.gguf.metadata import unsupported
from meshwright.weights.gguf_file import Entry
from meshwright.weights.quantized import ggml
from meshwright.weights.safetensors_file import Stored
from meshwright.weights.sources import Source

_DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Tensors:
    def __init__(self, path: Path, entries: Mapping[str, Entry]) -> None:
        self.path, self._entries, self._left = path, entries, dict.fromkeys(entries)
        known = [*_DENSE, *ggml.TYPES]
        if refused := {each.type_name: name for name, each in entries.items() if each.type_name not in known}:
            raise LoadError(
                f"{path} holds tensors of type {', '.join(sorted(refused))} (such as "
                f"{next(iter(refused.values()))}), which Meshwright does not read. It reads "
                f"{', '.join(known)}: use a file such as Q4_K_M or Q8_0."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def rows(self, name: str) -> int:
        return (1, *self._entry(name).shape)[-2]

    def take(self, name: str, *shape: int) -> Source:
        entry = self._entry(name)
        # GGML does not tell [n] from [1, n].
        if (1,) * (4 - len(shape)) + shape != (1,) * (4 - len(entry.shape)) + entry.shape:
            raise self.mismatch(f"{name} has shape {list(entry.shape)}, and should have {list(shape)}")
        self._left.pop(name, None)
        if entry.type_name in _DENSE:
            return Stored(shape, _DENSE[entry.type_name], entry.path, entry.offset)
        return ggml.ggml_source(entry.path, entry.offset, shape, entry.type_name)

    def require_all_taken(self, layers: int) -> None:
        for name in self._left:
            index = name.split(".")[1] if name.startswith("blk.") else ""
            if index.isdecimal() and int(index) >= layers:
                raise self.mismatch(f"it holds {name}, and block_count is {layers}")
            raise unsupported(self.path, f"there is a tensor {name}")

    def main_dtype(self) -> torch.dtype | None:
        """That of most of the matrices' values. None if they are quantized."""
        counts: collections.Counter[torch.dtype | None] = collections.Counter()
        for name, each in self._entries.items():
            # A small model's table of tokens may outweigh all its layers, and be of another type.
            if len(each.shape) > 1 and name.startswith("blk."):
                counts[_DENSE.get(each.type_name)] += math.prod(each.shape)
        return max(counts, key=counts.__getitem__, default=None)

    def mismatch(self, detail: str) -> LoadError:
        return LoadError(
            f"The tensors of {self.path} do not match its metadata: {detail}. Download or convert it again."
        )

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise self.mismatch(f"it has no {name}")
        return self._entries[name]
