"""Checkpoints of several safetensors files, whose index says which file holds each weight."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from meshwright.errors import LoadError
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import Source

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_map(index: Path) -> dict[str, str]:
    """The file of each weight, relative to the index's folder."""
    try:
        files = dict(json.loads(index.read_bytes())["weight_map"])
    except OSError as error:
        raise LoadError(f"{index} cannot be read: {error.strerror}. Check it and its permissions.") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise LoadError(
            f"{index} is not an index of weights ({type(error).__name__}: {error}). Download it again."
        ) from None
    for name in files.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise LoadError(
                f"{index} names {name!r}, which is not a file in the model's folder. Download it again."
            )
    return {key: Path(name).as_posix() for key, name in files.items()}


def read_indexed(
    index: Path, paths: Mapping[str, Path], read: Callable[[Path], Mapping[str, Source]] = read_header
) -> dict[str, Source]:
    """Each weight from the file that the index names. `paths` says where those files are.

    As in transformers, a weight that the index leaves out counts if one of these files holds it.
    """
    for path in paths.values():
        if not path.is_file():
            raise LoadError(
                f"The weight file {path} is missing, though {index.name} lists it. Download it again."
            )
    files, headers = weight_map(index), {name: read(path) for name, path in paths.items()}
    for key, name in files.items():
        if key not in headers[name]:
            raise LoadError(
                f"{index} says that {key} is in {name}, which does not hold it. Download the index and the "
                "weight files again, or correct that entry."
            )
    unlisted = _merged({paths[name]: header for name, header in headers.items()}, files)
    return {key: headers[name][key] for key, name in files.items()} | unlisted


def read_folder(folder: Path, wanted: Collection[str]) -> dict[str, Source]:
    """By the folder's index, or without one from all its files. No `wanted` weight is passed over."""
    files, indexes = sorted(folder.glob("*.safetensors")), sorted(folder.glob("*.safetensors.index.json"))
    if folder / INDEX in indexes:
        indexes = [folder / INDEX]
    if len(indexes) != 1:
        return _merged({file: read_header(file) for file in files})
    paths = listed_files(index := indexes[0])
    single = index.with_name(index.name.removesuffix(".index.json"))
    if single in files and single.name not in paths:
        if not any(path.exists() for path in paths.values()):  # the index of an earlier save
            return _merged({file: read_header(file) for file in files})
        raise LoadError(
            f"{folder} holds two sets of weights: {single.name}, and the files that {index.name} lists. "
            f"Keep one set, or give the path of {single.name} itself."
        )
    found = read_indexed(index, paths)
    if lacking := set(wanted) - found.keys():
        for file in (each for each in files if each.name not in paths):
            if passed_over := lacking & read_header(file).keys():
                raise LoadError(
                    f"{min(passed_over)} is only in {file}, which {index.name} does not list. Add it to the "
                    "index, or remove the file."
                )
    return found


def listed_files(index: Path) -> dict[str, Path]:
    return {name: index.parent / name for name in sorted(set(weight_map(index).values()))}


def _merged(headers: Mapping[Path, Mapping[str, Source]], but: Collection[str] = ()) -> dict[str, Source]:
    found: dict[str, Source] = {}
    homes: dict[str, Path] = {}
    for path, header in headers.items():
        for key, tensor in header.items():
            homes.setdefault(key, path)
            if key not in but and found.setdefault(key, tensor) is not tensor:
                raise LoadError(
                    f"{key} is in {path} and in {homes[key].name}, and no index says which "
                    f"counts. Keep one set of weights, or name its file in {INDEX}."
                )
    return found
