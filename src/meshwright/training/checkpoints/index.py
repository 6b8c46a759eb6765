"""The one file that says what a checkpoint holds. Replacing it is what makes a new checkpoint count."""

from __future__ import annotations

import re
import zlib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from meshwright.errors import LoadError
from meshwright.support.versioned_json import Format

NAME = "meshwright-checkpoint.json"
SHARDS = re.compile(r"shards-[0-9a-f]{16}")
BY_SHARD = " with state by shard"
_FORMAT = Format("checkpoint", 1, LoadError, "meshwright.save", "Use an earlier checkpoint, or copy it again")


class Piece(msgspec.Struct, frozen=True):
    file: str
    runs: dict[int, list[tuple[int, int]]]
    """By dim, the `(start, length)` of each run that it holds. Other dims are whole."""


class Entry(msgspec.Struct, frozen=True):
    """A tensor. Each piece is in its file under the entry's own key."""

    shape: tuple[int, ...]
    dtype: str
    pieces: list[Piece]


class File(msgspec.Struct, frozen=True):
    size: int
    crc32: int


class ShardState(msgspec.Struct, frozen=True):
    """All the optimizer's state of one shard. Its tensors are in the piece's file."""

    piece: Piece
    state: Any


class Optimizer(msgspec.Struct, frozen=True):
    kind: str
    """Its class's name. `BY_SHARD` follows if there is `by_shard`, so that a reader without it refuses."""
    groups: Any
    """With the names of the parameters under "params"."""
    state: dict[str, dict[str, Any]]
    """By parameter: what is not of its shape, such as the step. The rest is among the tensors."""
    by_shard: dict[str, list[ShardState]] = {}
    """For each parameter whose state cannot move to other shards."""
    general: list[Any] = []
    """By rank: the state that belongs to no parameter."""


class Index(msgspec.Struct, frozen=True):
    """Every struct that this reaches is part of the format: add fields with a default."""

    shards: Annotated[str, msgspec.Meta(pattern=rf"^{SHARDS.pattern}\Z")]
    files: dict[Annotated[str, msgspec.Meta(pattern=r"^rank-\d+\.safetensors\Z")], File]
    tensors: dict[str, Entry]
    """Under "weights/NAME" and "optimizer/NAME/KEY"."""
    optimizer: Optimizer | None
    random: list[Any]
    """By rank."""
    extra: Any


def write(folder: Path, index: Index) -> None:
    _FORMAT.write(folder / NAME, index)


def read(folder: Path) -> Index:
    if not (folder / NAME).exists():
        raise LoadError(f"{folder} holds no checkpoint: there is no {NAME}. Give a folder that save() wrote.")
    return _FORMAT.read(folder / NAME, Index)


def describe(path: Path) -> File:
    size = crc32 = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
    return File(size, crc32)
