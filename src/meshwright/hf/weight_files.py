"""Which of a model's files hold its weights, in the order in which transformers looks for them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from meshwright.errors import LoadError
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.safetensors_index import INDEX, SINGLE, listed_files, read_indexed
from meshwright.weights.sources import Source
from meshwright.weights.torch_file import read_torch_file

_COMPILED = "_orig_mod"
"""What `torch.compile` puts in the name of each weight inside the module that it wraps."""


@dataclass(frozen=True)
class WeightFormat:
    single: str
    index: str
    read: Callable[[Path], Mapping[str, Source]]

    def in_folder(self, folder: Path) -> Mapping[str, Source] | None:
        single, index = folder / self.single, folder / self.index
        paths = listed_files(index) if index.is_file() else {}
        if single.is_file() and self.single not in paths:
            if any(path.exists() for path in paths.values()):
                warnings.warn(
                    f"{folder} holds two sets of weights. As in transformers, {self.single} is read, and not "
                    f"the files that {self.index} lists. Remove the set that is out of date.",
                    stacklevel=1,
                )
            return self.read(single)
        return read_indexed(index, paths, self.read) if index.is_file() else None


def weight_formats(
    variant: str | None, use_safetensors: bool | None, named: str | None
) -> list[WeightFormat]:
    """`named` is the file that the config names, if it names one."""
    if named is not None:
        single = str(named).removesuffix(".index.json")
        if not single.endswith(".safetensors") or Path(single).is_absolute() or ".." in Path(single).parts:
            raise LoadError(
                f"transformers_weights in config.json is {named!r}, which is not a safetensors file in the "
                "model's folder. Correct it, or remove it."
            )
        return [WeightFormat(named if named == single else "", "" if named == single else named, read_header)]

    def varied(name: str) -> str:
        stem, _, suffix = name.rpartition(".")
        return name if variant is None else f"{stem}.{variant}.{suffix}"

    safe = WeightFormat(varied(SINGLE), varied(INDEX), read_header)
    pickled = WeightFormat(
        varied("pytorch_model.bin"), varied("pytorch_model.bin.index.json"), read_torch_file
    )
    return [safe, pickled] if use_safetensors is None else [safe] if use_safetensors else [pickled]


def uncompiled(tensors: Mapping[str, Source], name: str) -> dict[str, Source]:
    """Under the names that the weights have without `torch.compile`."""
    plain: dict[str, Source] = {}
    for key, source in tensors.items():
        short = ".".join(part for part in key.split(".") if part != _COMPILED)
        if plain.setdefault(short, source) is not source:
            raise LoadError(f"{name} holds {short} both with and without {_COMPILED}. Keep one of them.")
    return plain
