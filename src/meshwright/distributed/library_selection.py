"""Which collective library a job's devices allow."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from meshwright import devices
from meshwright.errors import LaunchError

VARIABLE = "MESHWRIGHT_COLLECTIVES"
GLOO = "gloo"
_SLOW = "Collectives go through gloo and the host's memory, which is slow"


class Member(msgspec.Struct, frozen=True):
    """What a rank tells the others about its device."""

    kind: str
    name: str
    place: str
    """Equal for ranks that draw on the same memory."""
    is_slice: bool
    library: str | None
    dtypes: frozenset[str] | None
    wish: str

    @classmethod
    def of(cls, device: devices.Device, host: str) -> Member:
        # Where each task has a cgroup of its own, as under Slurm, every task's card has the number 0.
        place = host if device.kind == "cpu" else device.uuid or f"{host} {device.kind}:{device.physical_id}"
        library, dtypes = devices.vendor(device.kind).collectives, devices.collective_dtypes(device)
        wish = os.environ.get(VARIABLE, "")
        return cls(device.kind, device.name, place, bool(device.slice_of), library, dtypes, wish)


@dataclass(frozen=True)
class Choice:
    library: str
    dtypes: frozenset[str] | None = None
    """What every rank's library can sum, or None for any."""
    through_host: bool = False
    warning: str = ""


def choose(members: Sequence[Member]) -> Choice:
    """Every rank has the same `members`, and so comes to the same choice."""
    wish, own = members[0].wish, members[0].library or GLOO
    if any(each.wish != wish for each in members):
        raise LaunchError(f"{VARIABLE} differs between the ranks. Give all of them the same, or unset it.")
    if all(each.kind == "cpu" for each in members):
        return Choice(GLOO)
    if wish not in ("", GLOO, own):
        raise LaunchError(
            f"{VARIABLE} holds {wish!r}. For these devices set it to {own} or {GLOO}, or unset it."
        )
    obstacle = "" if wish or len(members) == 1 else _obstacle(members)
    if obstacle or GLOO in (wish, own):
        return Choice(GLOO, through_host=True, warning=obstacle and f"{_SLOW}: {obstacle}")
    known = [each.dtypes for each in members if each.dtypes is not None]
    return Choice(own, frozenset.intersection(*known) if known else None)


def _obstacle(members: Sequence[Member]) -> str:
    """Why the devices' own library cannot serve, and what to do."""
    first, holders = members[0], dict[str, int]()
    if first.library is None:
        return f"torch has no collective library for the {first.name}. Use one rank if the model fits."
    library = first.library.upper()
    for rank, each in enumerate(members):
        if each.kind != first.kind:
            return f"rank 0 is on {first.kind} and rank {rank} on {each.kind}. Use devices of one kind."
        if each.is_slice:
            return f"rank {rank} has a MIG slice, which {library} refuses. Use whole GPUs, or one rank."
        if (other := holders.setdefault(each.place, rank)) != rank:
            return (
                f"ranks {other} and {rank} share one {each.name}, which {library} refuses. Give each rank a "
                f"device of its own. If each has one already, set {VARIABLE}={first.library}."
            )
    return ""
