"""Notices when other work competes with the ranks for the cores."""

from __future__ import annotations

import time

from meshwright.devices import host

_SAMPLE_SECONDS = 0.05
_MOST_DELAY = 0.05
"""The share of its time that a rank with a core of its own may stand ready to run, but not run."""


class Contention:
    """As one process feels it."""

    def __init__(self, pid: int) -> None:
        self._path = host.system_path(f"/proc/{pid}/schedstat")
        self._when, self._delay, self._is_high = time.monotonic(), self._seconds_delayed(), False

    def is_high(self) -> bool:
        """Since the previous sample."""
        if (now := time.monotonic()) - self._when > _SAMPLE_SECONDS:
            delay = self._seconds_delayed()
            # After a long pause the share would hide work that has just begun.
            self._is_high = delay - self._delay > _MOST_DELAY * min(now - self._when, 4 * _SAMPLE_SECONDS)
            self._when, self._delay = now, delay
        return self._is_high

    def _seconds_delayed(self) -> float:
        """0 on a kernel that keeps no count."""
        fields = host.read_text(self._path).split()
        return int(fields[1]) / 1e9 if fields[1:] else 0.0
