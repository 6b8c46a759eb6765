"""The plan file: versioned JSON that holds data only."""

from __future__ import annotations

import os
from typing import Any

import msgspec

from meshwright.devices.profiles import Profile
from meshwright.errors import PlanError
from meshwright.planning.placed_graph import PlacedGraph
from meshwright.support.versioned_json import Format

_FORMAT = Format("plan", 1, PlanError, "Plan.save or `meshwright plan -o`", "Copy it again, or plan again")


class Contents(msgspec.Struct, frozen=True):
    """Every struct that this reaches is part of the format: add fields last, and with a default."""

    axes: dict[str, int]
    ranks: tuple[int, ...]
    hardware: tuple[Profile, ...]
    limits: tuple[int, ...] | None
    pins: dict[str, Any]
    placed: PlacedGraph


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    # The graph has the device type, and the first release refuses a profile with a key that it does not know.
    rates = tuple(msgspec.structs.replace(each, device_type=None) for each in contents.hardware)
    _FORMAT.write(path, msgspec.structs.replace(contents, hardware=rates))


def read(path: str | os.PathLike[str]) -> Contents:
    return _FORMAT.read(path, Contents)
