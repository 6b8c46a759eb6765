"""What became of one thing that was to be built."""

from __future__ import annotations

from dataclasses import dataclass

STATUSES = ("built", "cached", "written", "unsupported", "skipped", "failed")


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str
    """One of `STATUSES`. Only "failed" fails a build."""
    detail: str = ""
