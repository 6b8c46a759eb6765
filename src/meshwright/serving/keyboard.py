"""The terminal of `meshwright chat`, as rank 0 reaches it through its stdin."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import sys
import termios
from collections import deque
from collections.abc import Iterator

_CTRL_C = b"\x03"
_LOCAL_MODES, _KEYS = 3, 6
_LONGEST_RAW_LINE = 4095
"""Without an editor, the terminal drops what a line has beyond this."""


def has_keyboard() -> bool:
    """A terminal that is open for writing too, as a shell leaves it."""
    return os.isatty(0) and fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR


class Keyboard:
    def __init__(self, is_shown: bool) -> None:
        """Answers that are shown on the terminal go there directly, to stay in order with the prompts."""
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401
        if is_shown:
            os.dup2(0, 1)
        self._ahead: deque[bytes] = deque()

    def line(self) -> bytes:
        """With editing and history. Empty at the end."""
        if self._ahead:
            return self._ahead.popleft()
        sys.stdin.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]
        output = os.dup(1)
        try:
            os.dup2(0, 1)  # Python edits a line only if stdout is the terminal too
            return input("> ").encode(errors="surrogateescape") + b"\n"
        except EOFError:
            self.say("")
            return b""
        finally:
            os.dup2(output, 1)
            os.close(output)

    def say(self, text: str) -> None:
        os.write(0, f"{text}\n".encode())

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Meanwhile Ctrl-C ends a line, and not the job."""
        usual, modes = termios.tcgetattr(0), termios.tcgetattr(0)
        modes[_LOCAL_MODES] &= ~termios.ISIG
        modes[_KEYS][termios.VEOL] = _CTRL_C
        termios.tcsetattr(0, termios.TCSANOW, modes)
        try:
            yield
        finally:
            termios.tcsetattr(0, termios.TCSANOW, usual)

    def is_interrupted(self) -> bool:
        """Lines that are typed ahead wait for their turn."""
        if select.select([0], [], [], 0)[0]:
            if (typed := os.read(0, _LONGEST_RAW_LINE + 1)).endswith(_CTRL_C):
                return True
            if len(typed) < _LONGEST_RAW_LINE:
                self._ahead.append(typed)
            else:
                self.say("(A line was too long to be typed ahead. Enter it again.)")
        return False
