"""Finds out whether every rank has come to a call. Unlike a collective, it can be given up."""

from __future__ import annotations

import time
from typing import Any

from torch.distributed import PrefixStore

from meshwright.errors import RankError


def roll_call(store: Any, rank: int, size: int, call: str, seconds: float) -> None:
    """The first verdict that a rank writes to the store holds for all that came."""
    rule = f"{call} must be called on every rank"
    try:
        store = PrefixStore(f"meshwright/{call}", store)
        number, own = store.add("round", 0), f"{rank}"
        store.set(f"{number}/{rank}", "")
        deadline, verdict = time.monotonic() + seconds, f"{number}/verdict"
        is_last = store.add(f"{number}/count", 1) == size
        while not is_last and not store.check([verdict]) and time.monotonic() < deadline:
            time.sleep(0.005)
        proposal = f"{'all' if is_last else 'late'} {own}"
        decided = store.compare_set(verdict, "", proposal).decode()
        if decided == proposal:
            store.add("round", 1)
        if decided.startswith("all"):
            return
        absent = [str(each) for each in range(size) if not store.check([f"{number}/{each}"])]
    except RuntimeError:  # the store lives in rank 0
        raise RankError(f"{rule}, and rank 0 has ended without it.") from None
    who = f"rank {', '.join(absent[:8])}" if absent else "a rank"
    raise RankError(
        f"{rule}, and {who} did not come within {seconds:g} s. Call it outside `if rank == 0`; if some ranks "
        "are just slow, pass a longer timeout=."
    )
