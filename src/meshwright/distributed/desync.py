"""Says which ranks have not come to a call, and whether they ever can.

Nothing goes through the store unless a rank has been waiting for some seconds.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import threading
import time
import traceback
import types
import warnings
from typing import Any

import msgspec
import torch.distributed as dist
from torch.distributed import PrefixStore

from meshwright import torch_compat
from meshwright.capture.frames import is_users
from meshwright.errors import RankError

LOOK_SECONDS, WARN_SECONDS = 2.0, 20.0
_C10D = dist.distributed_c10d
_WAITS = re.compile(r"\.wait\(")
_WAITS_FOR_DEVICE = re.compile(r"\.(wait|item|cpu|tolist|synchronize)\(")
"""A collective on a device holds up the host only at the next of these."""


class _Stuck(msgspec.Struct):
    """A rank that has stayed in one place, in what looks like a collective."""

    where: str
    collectives: dict[str, int]
    """How many it has begun, by the name of the process group."""
    peers: list[int]
    """Those from which it would take a message."""


class DesyncDetector:
    def __init__(self, store: Any, rank: int, size: int, is_on_host: bool) -> None:
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._store, self._rank, self._size = PrefixStore(f"meshwright/desync/{restarts}", store), rank, size
        self._waits = _WAITS if is_on_host else _WAITS_FOR_DEVICE
        self._call, self._count, self._start, self._next_look = "", 0, 0.0, 0.0
        self._has_warned = False
        self._failure: str | None = None
        threading.Thread(target=self._watch, name="meshwright-desync", daemon=True).start()

    def begin(self, call: str) -> None:
        """Every rank calls this as it comes to the same call."""
        if self._failure:
            raise RankError(f"The ranks are out of step since an earlier error: {self._failure}")
        self._call, self._count, self._has_warned = call, self._count + 1, False
        self._start = time.monotonic()
        self._next_look = self._start + LOOK_SECONDS

    def while_waiting(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + LOOK_SECONDS
        try:
            self._store.set(f"at/{self._rank}", str(self._count))
            absent = [each for each in range(self._size) if self._read(f"at/{each}") != b"%d" % self._count]
            stuck = {rank: data for rank in absent if (data := self._read(f"stuck/{rank}"))}
        except RuntimeError:  # the store has gone with rank 0, which the collective will find
            return
        rule = f"Every rank must make this call ({self._call})"
        remedy = "Call it outside `if rank == 0`, and use the result on one rank only."
        for rank, data in stuck.items():
            if self._waits_for_this_rank(peer := msgspec.json.decode(data, type=_Stuck)):
                self._failure = (
                    f"{rule}, and {_named(absent)} did not come: rank {rank} is waiting for rank "
                    f"{self._rank} in a collective of its own, at {peer.where}. {remedy}"
                )
                raise RankError(self._failure)
        if absent and not self._has_warned and now - self._start >= WARN_SECONDS:
            self._has_warned = True
            warnings.warn(
                f"{rule}, and {_named(absent)} did not come within {WARN_SECONDS:g} s. This rank goes on "
                f"waiting, which is right if they are just slow. If they skip the call: {remedy}",
                stacklevel=1,
            )

    def _read(self, key: str) -> bytes:
        return bytes(self._store.get(key)) if self._store.check([key]) else b""

    def _waits_for_this_rank(self, peer: _Stuck) -> bool:
        ahead = (
            peer.collectives.get(name, 0) > count for name, count in torch_compat.collectives_begun().items()
        )
        return self._rank in peer.peers or any(ahead)

    def _watch(self) -> None:
        """Tells the store when a thread of this rank has been in one collective for a whole look."""
        before: set[object] = set()
        posted = b""
        while dist.is_initialized():
            time.sleep(LOOK_SECONDS)
            waiting = {
                (id(frame), frame.f_lasti): frame
                for frame in sys._current_frames().values()
                if self._is_waiting(frame)
            }
            with contextlib.suppress(RuntimeError, ValueError):  # the job is ending
                stuck = next((self._describe(frame) for key, frame in waiting.items() if key in before), b"")
                if stuck != posted:
                    self._store.set(f"stuck/{self._rank}", (posted := stuck).decode())
            before, waiting = set(waiting), {}

    def _is_waiting(self, frame: types.FrameType) -> bool:
        filename = frame.f_code.co_filename
        if filename == _C10D.__file__:
            return True
        return is_users(filename) and bool(
            self._waits.search(linecache.getline(filename, frame.f_lineno or 0))
        )

    def _describe(self, frame: types.FrameType) -> bytes:
        lines = (each for each in traceback.walk_stack(frame) if is_users(each[0].f_code.co_filename))
        caller, number = next(lines, (frame, frame.f_lineno))
        peers = []
        if frame.f_code.co_filename == _C10D.__file__ and frame.f_code.co_name in ("send", "recv"):
            peer = frame.f_locals.get("src", frame.f_locals.get("dst"))
            peers = [peer] if isinstance(peer, int) else []
        where = f"{os.path.basename(caller.f_code.co_filename)}:{number}"
        return msgspec.json.encode(_Stuck(where, torch_compat.collectives_begun(), peers))


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if ranks[1:] else ''} {', '.join(map(str, ranks[:8]))}{more}"
