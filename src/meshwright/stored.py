"""The envelope of the JSON files that users keep: a format's name, its version, and a checksum."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from meshwright.cache import write_atomically
from meshwright.errors import MeshwrightError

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
        try:
            write_atomically(
                path, json.dumps(head | {self.noun: body}, separators=(",", ":")).encode() + b"\n"
            )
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
        if version != self.version or document.get("sha256") != _digest(document.get(self.noun)):
            raise self._damaged(path, "its version or checksum is wrong")
        try:
            return msgspec.json.decode(json.dumps(document[self.noun]), type=kind)
        except msgspec.DecodeError as error:
            raise self._damaged(path, str(error)) from None

    def _damaged(self, path: str | os.PathLike[str], reason: str) -> MeshwrightError:
        return self.error(f"The {self.noun} {path} is damaged or was edited ({reason}). {self.remedy}.")


def _digest(body: object) -> str:
    """Of the values, so that re-indenting the file or changing its line ends does no harm."""
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
