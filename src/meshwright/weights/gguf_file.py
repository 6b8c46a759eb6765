"""Reads the header of a GGUF file: its metadata, and where its tensors lie.

`gguf.GGUFReader` makes several arrays for each token, which takes many seconds for a real vocabulary, and
believes the counts of a damaged file.
"""

from __future__ import annotations

import math
import mmap
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from meshwright.errors import LoadError

_MOST_HEADER_BYTES = 1 << 28
_MOST_DIMS = 4
_LENGTH = struct.Struct("<Q")
_SCALARS: dict[int, str] = {
    GGUFValueType.UINT8: "u1",
    GGUFValueType.INT8: "i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class Entry:
    """A tensor, with its shape in torch's order."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    type_name: str


@dataclass(frozen=True, repr=False)
class Strings:
    """An array of strings, left as stored until it is needed."""

    stored: bytes
    count: int

    def encoded(self) -> list[bytes]:
        found, at = [], 0
        for _ in range(self.count):
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(self.stored, at)[0]
            found.append(self.stored[start:at])
        return found

    def __repr__(self) -> str:
        return f"{self.count} strings"


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Numbers, strings, numpy arrays and `Strings`."""
    tensors: dict[str, Entry]


def damaged(path: Path, detail: str) -> LoadError:
    return LoadError(f"{path} is truncated or damaged: {detail}. Delete it and download or copy it again.")


def read_header(path: Path) -> Header:
    try:
        with open(path, "rb") as file:
            _require_gguf(path, file.read(8))
            size = os.fstat(file.fileno()).st_size
            with mmap.mmap(file.fileno(), min(size, _MOST_HEADER_BYTES), access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header(size)
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror or error}. Check the path.") from None


def _require_gguf(path: Path, start: bytes) -> None:
    if start == b"version ":
        raise LoadError(f"{path} is a pointer of Git LFS, and not the model. Run `git lfs pull`.")
    if len(start) < 8:
        raise damaged(path, f"it has only {len(start)} bytes")
    if start[:4] != b"GGUF":
        raise LoadError(f"{path} is not a GGUF file: it starts with {start[:4]!r}. Download it again.")
    if int.from_bytes(start[4:], "big") in (2, 3):
        raise LoadError(f"{path} is big-endian, which is not supported. Convert it with gguf-convert-endian.")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        raise LoadError(f"{path} has GGUF version {version}, and only 2 and 3 are read. Convert it again.")


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at, self.where = path, data, 8, "its header"

    def header(self, size: int) -> Header:
        tensor_count, key_count = self.integer(8), self.integer(8)
        metadata: dict[str, Any] = {}
        for index in range(key_count):
            key = self.name(f"key {index} of {key_count}", metadata)
            metadata[key] = self.value(self.integer(4))
        listed: dict[str, tuple[tuple[int, ...], int, int]] = {}
        for index in range(tensor_count):
            name = self.name(f"tensor {index} of {tensor_count}", listed)
            if (dims := self.integer(4)) > _MOST_DIMS:
                raise damaged(self.path, f"{name} has {dims} dims")
            shape = tuple(self.integer(8) for _ in range(dims))[::-1]
            listed[name] = shape, self.integer(4), self.integer(8)
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(self.path, f"general.alignment is {alignment!r:.40}, and not a power of two")
        return Header(metadata, self.placed(listed, alignment, size))

    def placed(
        self, listed: dict[str, tuple[tuple[int, ...], int, int]], alignment: int, size: int
    ) -> dict[str, Entry]:
        """The tensors fill the rest of the file, so a wrong shape, type or offset shows as a gap."""
        start = end = self.at + -self.at % alignment
        entries = {}
        for name, (shape, code, offset) in sorted(listed.items(), key=lambda item: item[1][2]):
            if code not in GGML_QUANT_SIZES:
                raise LoadError(
                    f"{name} in {self.path} has the unknown GGML type {code}. Use a file of another type, "
                    "such as Q4_K_M or Q8_0."
                )
            kind = GGMLQuantizationType(code)
            values, block_bytes = GGML_QUANT_SIZES[kind]
            if not shape or 0 in shape or shape[-1] % values:
                raise damaged(self.path, f"{name} cannot have the shape {list(shape)} in {kind.name}")
            if start + offset != end:
                raise damaged(self.path, f"{name} does not start where the tensor before it ends")
            entries[name] = Entry(self.path, end, shape, kind.name)
            end += math.prod(shape) // values * block_bytes
            if end > size:
                raise damaged(self.path, f"{name} ends at byte {end}, and the file has {size}")
            end += -end % alignment
        if size > end:
            raise damaged(self.path, f"its last {size - end} bytes belong to no tensor")
        return entries

    def name(self, where: str, taken: dict[str, Any]) -> str:
        self.where = where
        name = self.text()
        if not name or not name.isprintable() or len(name) > 1024:
            raise damaged(self.path, f"{where} has the name {name[:40]!r}")
        if name in taken:
            raise damaged(self.path, f"it holds {name} twice")
        self.where = name
        return name

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY:
            (number,) = self.numbers(kind, 1)
            # The shortest decimal of a float32 is what the model's config said, such as 1e-05.
            return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()
        kind, count = self.integer(4), self.integer(8)
        return self.strings(count) if kind == GGUFValueType.STRING else self.numbers(kind, count)

    def numbers(self, kind: int, count: int) -> Any:
        if kind not in _SCALARS:
            raise damaged(self.path, f"{self.where} holds values of the unknown type {kind}")
        dtype = np.dtype(_SCALARS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def strings(self, count: int) -> Strings:
        data, end, length_at = self.data, self.at, _LENGTH.unpack_from
        last = len(data) - _LENGTH.size
        for _ in range(count):
            if end > last:
                raise self.cut_short()
            end += 8 + length_at(data, end)[0]
        return Strings(self.take(end - self.at), count)

    def text(self) -> str:
        try:
            # No result depends on a description.
            return self.take(self.integer(8)).decode(
                errors="replace" if self.where.startswith("general.") else "strict"
            )
        except UnicodeDecodeError:
            raise damaged(self.path, f"{self.where} is not UTF-8") from None

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.cut_short()
        return self.data[start : self.at]

    def cut_short(self) -> LoadError:
        return damaged(self.path, f"{self.where} runs past the end")
