"""Reads JSON that others wrote, and collects all that is wrong with it, each fault under its path."""

from __future__ import annotations

import json
import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshwright.errors import MeshwrightError
from meshwright.support.units import format_bytes

MOST_BYTES, MOST_VALUES, MOST_LEVELS = 8 * 2**20, 250_000, 32
_MOST_FAULTS = 1000
_ABSENT = object()
_KINDS = {
    dict: "an object",
    list: "a list",
    str: "text",
    bool: "true or false",
    int: "a whole number",
    float: "a fraction",
    type(None): "null",
}


class InvalidDocument(MeshwrightError):
    """`faults` holds a JSON path and a complaint for each."""

    def __init__(self, heading: str, faults: list[tuple[str, str]]) -> None:
        super().__init__("\n  ".join([heading, *(f"{path} {complaint}" for path, complaint in faults)]))
        self.faults = faults


def name_of(path: str) -> str:
    return "stdin" if path == "-" else path


def read_json(path: str) -> Any:
    """From a file, or from stdin for "-"."""
    name = name_of(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MOST_BYTES + 1)
        else:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise MeshwrightError(f"{name} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > MOST_BYTES:
        raise MeshwrightError(
            f"{name} is larger than {format_bytes(MOST_BYTES)}, and a kernel request has a few KiB. "
            "Give one request."
        )
    # Reading takes time by the value, and one of these stands before each, in any encoding.
    if sum(map(data.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise MeshwrightError(
            f"{name} holds more than {MOST_VALUES:,} values, and a kernel request has a few hundred. "
            "Give one request."
        )
    too_deep = MeshwrightError(
        f"{name} is nested more than {MOST_LEVELS} levels deep, which no kernel request is. Check the file."
    )
    try:
        document = json.loads(data, object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise MeshwrightError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise MeshwrightError(f"{name} is not valid JSON: {error}. Mend it, or copy it again.") from None
    level = [document]
    for _ in range(MOST_LEVELS + 1):
        nested = (each for each in level if isinstance(each, dict | list))
        level = [item for each in nested for item in (each.values() if isinstance(each, dict) else each)]
    if level:
        raise too_deep
    return document


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object has the key {key[:80]!r} twice")
        found[key] = value
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:80]} is not a finite number")
    return number


@dataclass(frozen=True)
class Node:
    """A place in a document. Asking it for the wrong kind notes a fault and gives an empty value."""

    value: Any
    path: str = "$"
    faults: list[tuple[str, str]] = field(default_factory=list)
    is_excused: bool = False
    """What holds it is at fault already."""

    @property
    def is_given(self) -> bool:
        return self.value is not _ABSENT and self.value is not None

    def __getitem__(self, key: str) -> Node:
        fits = self.has_kind(dict)
        return Node(
            self.value.get(key, _ABSENT) if fits else _ABSENT,
            f"{self.path}.{key}",
            self.faults,
            is_excused=not fits,
        )

    def complain(self, complaint: str) -> None:
        fault = (self.path, complaint)
        if not self.is_excused and fault not in self.faults[-1:]:
            self.faults.append(fault)
        if len(self.faults) == _MOST_FAULTS:
            raise InvalidDocument(f"Reading stopped after {_MOST_FAULTS} faults:", self.faults)

    def has_kind(self, *kinds: type) -> bool:
        if type(self.value) in kinds:
            return True
        found = _KINDS.get(type(self.value), "something else")
        self.complain("is missing" if self.value is _ABSENT else f"is {found}, not {_KINDS[kinds[0]]}")
        return False

    def anything(self) -> Any:
        return self.value if self.has_kind(*_KINDS) else None

    def items(self, nullable: bool = False) -> list[Node]:
        if (nullable and self.value is None) or not self.has_kind(list):
            return []
        return [Node(item, f"{self.path}[{index}]", self.faults) for index, item in enumerate(self.value)]

    def optional_items(self) -> list[Node]:
        return self.items() if self.is_given else []

    def text(self, choices: tuple[str, ...] = ()) -> str:
        if not self.has_kind(str):
            return ""
        if not self.value.strip():
            self.complain("is empty")
        elif choices and self.value not in choices:
            self.complain(f"is {self.value[:80]!r}, not one of {', '.join(choices)}")
        return str(self.value)

    def text_or(self, default: str) -> str:
        return self.text() if self.is_given else default

    def flag(self) -> bool:
        return self.has_kind(bool) and bool(self.value)

    def integers(self) -> tuple[int, ...]:
        return tuple(item.value for item in self.items() if item.has_kind(int))

    def numbers(self) -> tuple[int | float, ...]:
        return tuple(item.value for item in self.items() if item.has_kind(int, float, bool))

    def shape(self) -> tuple[int, ...]:
        """-1 is a size that is not fixed, and -2 a number of dims that is not."""
        if min(sizes := self.integers(), default=0) < -2:
            self.complain(f"has the size {min(sizes)}")
        return sizes

    def ranges(self) -> tuple[tuple[int, int], ...]:
        """-1 for a bound that is open."""
        pairs = []
        for pair in self.items():
            bounds = [b.value if b.is_given and b.has_kind(int) else -1 for b in pair.items()]
            if len(bounds) == 2:
                pairs.append((bounds[0], bounds[1]))
            elif isinstance(pair.value, list):
                pair.complain("is not a pair of bounds")
        return tuple(pairs)

    def finish(self, heading: str) -> None:
        if self.faults:
            raise InvalidDocument(heading, list(dict.fromkeys(self.faults)))
