"""Ends a text at a stop string, however the tokens cut it."""

from __future__ import annotations

from collections.abc import Sequence


def unfinished_start(text: str, markers: Sequence[str]) -> int:
    """Where the end of `text` could be the beginning of a marker, or else its length."""
    for start in range(max(0, len(text) - max(map(len, markers), default=0)), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)


class StopStrings:
    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self.held = ""
        """The text that may yet turn out to be a stop string."""
        self.is_met = False

    def passed(self, text: str) -> str:
        """What is now known to come before any stop string."""
        text = self.held + text
        if found := [(text.find(each), len(each)) for each in self._stops if each in text]:
            self.held, self.is_met = "", True
            return text[: min(start + size * self._keeps_stop for start, size in found)]
        end = unfinished_start(text, self._stops)
        self.held = text[end:]
        return text[:end]
