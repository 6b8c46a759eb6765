"""The launcher's own stdout and stderr, which all ranks share."""

import errno
import os
import re
import select
import sys
import threading
import time
from dataclasses import dataclass

from meshwright.launch.worker_group import Stream, Worker

_DESCRIPTORS = {"stdout": 1, "stderr": 2}
_LONGEST_LINE = 1 << 20
_BAR_SECONDS = 5
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CLEAR_LINE = b"\r\x1b[K"
_SHOW_CURSOR = b"\x1b[?25h"
# Cursor movement would let one rank write over another's lines. Colours stay.
_MOVEMENT = re.compile(rb"\x1b\[[0-9;?]*[A-HJKSTfhlsu]")
# How nested progress bars get back to their own row. It redraws a line, and does not end one.
_UP_AND_DOWN = re.compile(rb"\x1b\[A\r*\n")


@dataclass
class _Line:
    """What one stream of one worker has written since its last newline."""

    tag: bytes
    descriptor: int
    text: bytes = b""
    shown: bytes = b""
    shown_at: float = -_BAR_SECONDS


def _as_seen(text: bytes) -> bytes:
    """What is left of a line after each carriage return has started it again."""
    return next((part for part in reversed(_MOVEMENT.sub(b"", text).split(b"\r")) if part), b"")


class Console:
    """Whole, tagged lines from every rank; or with `passthrough`, rank 0's bytes as they are.

    On a terminal, an unfinished line (a progress bar or a prompt) is redrawn in place below the others.
    Anywhere else a progress bar becomes one line every few seconds.
    """

    def __init__(self, passthrough: bool) -> None:
        self.broken = False
        """Whether the reader of our stdout has gone, as `head` does."""
        self.lost = ""
        """Why the results of a command, which go to stdout, could not be written."""
        self.muted = False
        """Whether the workers' stderr is held back, because a verdict is about to follow."""
        self._passthrough = passthrough
        self._terminals = {descriptor for descriptor in _DESCRIPTORS.values() if os.isatty(descriptor)}
        self._lines: dict[tuple[int | None, str], _Line] = {}
        self._drawn: _Line | None = None
        self._mid_line = False
        self._cursor_hidden = False
        self._lock = threading.Lock()
        for stream in (sys.stdout, sys.stderr):
            if stream is not None:
                stream.flush()

    def show(self, worker: Worker, stream: Stream, data: bytes) -> None:
        descriptor = _DESCRIPTORS[stream]
        if (stream == "stderr" and self.muted) or worker.hidden_streams & descriptor:
            return
        with self._lock:
            if not self._passthrough:
                tag = f"[{worker.name} {worker.host}] ".encode()
                self._show_lines(self._lines.setdefault((worker.rank, stream), _Line(tag, descriptor)), data)
            elif worker.rank == 0:
                self._write(descriptor, data)
                if descriptor == 2 or self._terminals == {1, 2}:
                    if visible := _MOVEMENT.sub(b"", data):
                        self._mid_line = not visible.endswith((b"\n", b"\r"))
                    if toggles := re.findall(rb"\x1b\[\?25([hl])", data):
                        self._cursor_hidden = toggles[-1] == b"l"

    def flush(self, worker: Worker) -> None:
        """Finish the lines that a worker left without a newline."""
        with self._lock:
            for stream in _DESCRIPTORS:
                line = self._lines.pop((worker.rank, stream), None)
                if line and _as_seen(line.text):
                    self._show_lines(line, b"\n")

    def restore(self) -> None:
        """Undo what a progress display that was cut short did to the terminal."""
        if self._cursor_hidden:
            self._cursor_hidden = False
            self._write(2, _SHOW_CURSOR)

    def say(self, message: str) -> None:
        # The lock's holder may be stuck behind a pager, and a verdict on stderr must not wait for that.
        locked = self._lock.acquire(timeout=1)
        try:
            self._erase()
            opening = "\n" if self._mid_line else ""
            self._mid_line = False
            self._write(2, f"{opening}meshwright: {message}\n".encode(errors="backslashreplace"))
        finally:
            if locked:
                self._lock.release()

    def _show_lines(self, line: _Line, data: bytes) -> None:
        text, count = line.text + data, 1
        while count:
            text, count = _UP_AND_DOWN.subn(b"\r", text)
        *whole, line.text = text.split(b"\n")
        if len(line.text) > _LONGEST_LINE:
            whole, line.text = [*whole, line.text], b""
        texts = [_as_seen(text) for text in whole]
        if texts:
            if line.shown and texts[0] == line.shown:
                del texts[0]
            line.shown = b""
        seen = _as_seen(line.text)
        if (restart := line.text.rfind(b"\r", 0, -1)) >= 0:
            if (
                line.descriptor not in self._terminals
                and seen
                and time.monotonic() > line.shown_at + _BAR_SECONDS
            ):
                texts.append(seen)
                line.shown, line.shown_at = seen, time.monotonic()
            if _as_seen(line.text[restart:]):
                line.text = line.text[restart:]

        drawn = self._drawn
        self._erase()
        self._write(line.descriptor, b"".join(line.tag + _valid(text) + b"\n" for text in texts))
        # A bar keeps its place until it is finished, or several would flicker in turn.
        for candidate in (drawn, line):
            if candidate and candidate.descriptor in self._terminals and _as_seen(candidate.text):
                self._draw(candidate)
                break

    def _draw(self, line: _Line) -> None:
        # With wrapping off the terminal cuts a long line, so one carriage return is enough to erase it.
        self._write(line.descriptor, b"\x1b[?7l" + line.tag + _valid(_as_seen(line.text)) + b"\x1b[?7h")
        self._drawn = line

    def _erase(self) -> None:
        if self._drawn:
            self._write(self._drawn.descriptor, _CLEAR_LINE)
            self._drawn = None

    def _write(self, descriptor: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except OSError as error:
                # A terminal that has closed is no reason to end a job that ignores SIGHUP.
                if descriptor == 1 and self._passthrough and error.errno in _NO_ROOM:
                    self.lost = str(error.strerror)
                self.broken |= descriptor == 1 and (isinstance(error, BrokenPipeError) or bool(self.lost))
                return


def _valid(text: bytes) -> bytes:
    return text.decode(errors="replace").encode()
