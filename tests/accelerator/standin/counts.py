"""What the host has asked of the device, from any of its threads."""

import contextlib
from dataclasses import dataclass, field


@dataclass(eq=False)
class Counts:
    launches: list[str] = field(default_factory=list)
    """As "mm", "attention:flash", "nccl:all_reduce", "triton:<kernel>" or "graph:replay"."""
    copies: list[str] = field(default_factory=list)
    """Each is "to_device" or "to_host"."""
    waits: list[str] = field(default_factory=list)
    """Those that leave the device idle, each with its cause and the line that asked."""
    late_waits: list[str] = field(default_factory=list)
    """Those for an event behind which more launches are queued, so that the device stays busy."""
    captured: list[str] = field(default_factory=list)
    """The launches and copies that went into a graph."""
    replayed: list[str] = field(default_factory=list)
    """The launches and copies inside the graphs that were replayed."""


_open = []


@contextlib.contextmanager
def counting():
    _open.append(counts := Counts())
    try:
        yield counts
    finally:
        _open.remove(counts)


def note(kind, *names):
    for counts in _open:
        getattr(counts, kind).extend(names)
