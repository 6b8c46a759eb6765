"""A file's keys with their types checked, and a record of which were read."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from meshwright.errors import LoadError
from meshwright.weights.gguf_file import Strings, damaged

T = TypeVar("T")


class Metadata:
    """The keys that start with `prefix`."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str) -> None:
        self.path, self.prefix = path, prefix
        self.values = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        self._read: set[str] = set()

    def get(self, key: str) -> Any:
        self._read.add(key)
        return self.values.get(key)

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self._read]

    def size(self, key: str, default: int | None = None) -> int:
        """Required if there is no default."""
        size = self.optional_size(key) or default
        if not size:
            raise damaged(self.path, f"{self.prefix}{key} is missing or 0")
        return size

    def optional_size(self, key: str) -> int | None:
        """Writers say 0 for none, and may repeat a size for each layer."""
        value = self.get(key)
        if isinstance(value, np.ndarray) and value.size:
            if (value != value[0]).any():
                raise self.unsupported(key)
            value = value[0].item()
        if value is not None and (type(value) is not int or not 0 <= value < 1 << 31):
            raise self.wrong(key, "a size")
        return value or None

    def number(self, key: str, default: T) -> float | T:
        if (value := self.get(key)) is None:
            return default
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.wrong(key, "a number from 0 up")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key), bool | None):
            raise self.wrong(key, "true or false")
        return default if value is None else value

    def text(self, key: str) -> str | None:
        if not isinstance(value := self.get(key), str | None):
            raise self.wrong(key, "a string")
        return value

    def strings(self, key: str) -> list[str] | None:
        if (value := self.get(key)) is None:
            return None
        if not isinstance(value, Strings):
            raise self.wrong(key, "a list of strings")
        try:
            return [each.decode() for each in value.encoded()]
        except UnicodeDecodeError as error:
            raise damaged(self.path, f"{error.object[:40]!r} in {self.prefix}{key} is not UTF-8") from None

    def numbers(self, key: str, count: int | None = None) -> list[Any] | None:
        if (value := self.get(key)) is None:
            return None
        if not isinstance(value, np.ndarray) or count not in (None, len(value)):
            raise self.wrong(key, f"a list of {count or 'some'} numbers")
        return list(value.tolist())

    def wrong(self, key: str, expected: str) -> LoadError:
        return damaged(self.path, f"{self._shown(key)}, and not {expected}")

    def unsupported(self, key: str) -> LoadError:
        return unsupported(self.path, self._shown(key))

    def _shown(self, key: str) -> str:
        value = self.values.get(key)
        shown = value[:20].tolist() if isinstance(value, np.ndarray) else value
        return f"{self.prefix}{key} is {shown!r:.80}"


def unsupported(path: Path, what: str) -> LoadError:
    return LoadError(
        f"In {path}, {what}, which Meshwright does not support. Use the model that the file was made from, "
        "with --quantize (quantize=) if it is too large."
    )
