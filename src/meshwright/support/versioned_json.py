"""The envelope of the JSON files that users keep: a format's name, its version, and a checksum."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from meshwright.errors import MeshwrightError
from meshwright.support.cache import write_atomically

T = TypeVar("T")


@dataclass(frozen=True)
class Format:
    noun: str
    version: int
    error: type[MeshwrightError]
    writer: str
    remedy: str

    def write(self, path: str | os.PathLike[str], contents: object) -> None:
        body = json.loads(msgspec.json.encode(contents))
        head = {"format": f"meshwright-{self.noun}", "version": self.version, "sha256": _digest(body)}
        document = head | {self.noun: body, "notation": msgspec.to_builtins(_Notation.of(body))}
        try:
            write_atomically(path, json.dumps(document, separators=(",", ":")).encode() + b"\n")
        except OSError as error:
            raise self.error(
                f"The {self.noun} cannot be written to {path}: {error.strerror}. Choose another path."
            ) from None

    def read(self, path: str | os.PathLike[str], kind: type[T]) -> T:
        try:
            document = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise self.error(
                f"The {self.noun} {path} cannot be read: {error.strerror}. Check the path."
            ) from None
        except (ValueError, RecursionError) as error:
            raise self._damaged(path, f"it is not JSON: {error}") from None
        if not isinstance(document, dict) or document.get("format") != f"meshwright-{self.noun}":
            raise self.error(f"{path} is not a {self.noun} file. Write one with {self.writer}.")
        version = document.get("version")
        if isinstance(version, int) and version > self.version:
            raise self.error(
                f"The {self.noun} {path} has the newer format version {version}, and this Meshwright reads "
                f"up to {self.version}. Upgrade Meshwright."
            )
        if version not in range(1, self.version + 1):
            raise self._damaged(path, "its version is wrong")
        try:
            body = document.get(self.noun)
            if document.get("sha256") != _digest(body) and "notation" in document:
                body = msgspec.convert(document["notation"], _Notation, strict=False).restored(body)
            if document.get("sha256") != _digest(body):
                older = "" if "notation" in document else "; in this older file the order of keys counts too"
                raise self._damaged(path, f"its checksum is wrong{older}")
            return msgspec.json.decode(json.dumps(body), type=kind)
        except (msgspec.DecodeError, RecursionError, OverflowError) as error:
            raise self._damaged(path, str(error)) from None

    def _damaged(self, path: str | os.PathLike[str], reason: str) -> MeshwrightError:
        return self.error(f"The {self.noun} {path} is damaged or was edited ({reason}). {self.remedy}.")


class _Notation(msgspec.Struct):
    """What JSON tools feel free to change, though it has a meaning here, such as the order of axes."""

    keys: list[list[int]]
    """For each object, depth first: the place that each of its keys has among the sorted keys."""
    floats: list[int]
    """Which of the numbers, counted depth first, are whole floats such as 2.0."""

    @classmethod
    def of(cls, body: Any) -> _Notation:
        items = list(_depth_first(body))
        places = (
            (each, {key: place for place, key in enumerate(sorted(each))})
            for each in items
            if isinstance(each, dict)
        )
        numbers = (each for each in items if type(each) in (int, float))
        return cls(
            [[place[key] for key in each] for each, place in places],
            [count for count, each in enumerate(numbers) if type(each) is float and each.is_integer()],
        )

    def restored(self, body: Any) -> Any:
        """The checksum then tells whether this is what was written."""
        orders, floats, counts = iter(self.keys), set(self.floats), itertools.count()

        def restore(item: Any) -> Any:
            if isinstance(item, list):
                return [restore(each) for each in item]
            if isinstance(item, dict):
                keys, order = sorted(item), next(orders, [])
                fits = sorted(order) == list(range(len(keys)))
                return {keys[place]: restore(item[keys[place]]) for place in order} if fits else item
            if type(item) in (int, float) and next(counts) in floats:
                return float(item)
            return int(item) if type(item) is float and item.is_integer() else item

        return restore(body)


def _depth_first(item: Any) -> Iterator[Any]:
    yield item
    for each in item.values() if isinstance(item, dict) else item if isinstance(item, list) else ():
        yield from _depth_first(each)


def _digest(body: object) -> str:
    """Of the values, so that re-indenting the file or changing its line ends does no harm."""
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
