"""Follow a Python traceback through a log, to the line that names its exception."""

import re
from dataclasses import dataclass

OPENING = "Traceback (most recent call last):"
_NAME = re.compile(r"[A-Za-z_]\w*(?:\.[\w<>]+)*(?=: |:?\s*$)")
_CLASS = re.compile(r"(?:[\w<>]+\.)*(?:Exception|[A-Z]\w*[a-z][A-Z]\w*)|(?:\w+\.)+[A-Z]\w*")


@dataclass
class Traceback:
    """One that a process is in the middle of printing. Its exception may have any name."""

    column: int
    start: int
    after_frame: bool = False

    def takes_frame(self, text: str) -> bool:
        """Frames quote source lines, and one may well mention an error that was not raised."""
        rest = text[self.column :]
        is_frame = rest.startswith('  File "') or (self.after_frame and rest.startswith(("    ", "  [Prev")))
        self.after_frame |= is_frame
        return is_frame

    def exception_in(self, text: str) -> str | None:
        name = _NAME.match(text, self.column)
        after_frame, self.after_frame = self.after_frame, False
        if name is None or text[self.column - 1 : self.column].isalnum():
            return None
        # Other ranks' untagged lines can come between, and they seldom start with a class's name.
        return name[0] if _CLASS.fullmatch(name[0]) or (after_frame and name[0].istitle()) else None
