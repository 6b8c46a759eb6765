"""Pick out the few lines of a block that deserve a closer look.

A long log repeats a handful of lines with other numbers. So the search runs on the distinct *shapes* of a
block: its lines in lower case, with every digit a 0.
"""

import functools
import re
import string
from collections.abc import Iterator
from typing import NamedTuple

from meshwright.diagnose.catalogue import Phrase, phrases
from meshwright.diagnose.lines import CODE_CONTEXT

_TO_SHAPE = bytes.maketrans(
    f"{string.ascii_uppercase}{string.digits}\r".encode(), f"{string.ascii_lowercase}{'0' * 10}\n".encode()
)
_WORDS = (
    b"traceback (most",
    b"possible cause",
    b"solution:",
    b"[func:",
    b"what():",
    b"last error:",
    b"acl_error_",
    b"hccl_e_",
)
# Text that is common, each with the pattern that says whether it matters.
_FORMS = {
    b"error": rb"error(?<=[a-z0]error)(?::|\s*$)",
    b"exception": rb"exception(?::|\s*$)",
    b"000000": CODE_CONTEXT.encode() + rb"000000(?!0)",
    b"err00000": rb"",
    b"errno[0x": rb"",
    b"cuda": rb"cuda.{0,200}(?:error|failure)[ :(]+0",
    b"nccl error 0": rb"",
    b"hccl": rb"hccl.{0,200}(?:error code is |error: ?|ret ?[=:\[] ?)0",
}
# The numbers that can change what a line means: ranks, codes, signals and message ids.
_TELLING = re.compile(
    rb"(?:rank\w*?|default|worker|code|ret[a-z]*|result|status|err[a-z]*|fail[a-z]*|signal|with| -|^|^\[0+,"
    rb"|xid(?: \([^)]{0,40}\))?"
    rb"|(?:(?<![a-z0])|(?<=\\n))[ew][a-z]?(?=0000))(?: is)?[ :=_\[(\"'-]{0,8}(?:tp)?0[0a-fx]*"
)
_MESSAGE_ID = re.compile(rb"0000(?<=[ew][a-z0]0000)(?![a-z0])(?:(?<![a-z0].{6})|(?<=\\n.{6}))")


def shapes(block: bytes) -> list[bytes]:
    """One for each line, and as long as it."""
    return block.translate(_TO_SHAPE).split(b"\n")


class _Trigger(NamedTuple):
    text: bytes
    longest_word: bytes
    form: re.Pattern[bytes]
    phrases: list[Phrase]


@functools.cache
def _triggers() -> list[_Trigger]:
    forms: list[tuple[bytes, bytes, list[Phrase]]] = [(word, b"", []) for word in _WORDS]
    forms += [(text, form, []) for text, form in _FORMS.items()]
    for phrase in phrases():
        # Its digits become 0 too, except those that count repeats.
        form = re.sub(r"[0-9](?![0-9,]*\})", "0", phrase.pattern.pattern)
        forms.append((phrase.opening.encode().translate(_TO_SHAPE), form.encode(), [phrase]))
    return [
        _Trigger(text, max(text.split(), key=len), re.compile(form), found) for text, form, found in forms
    ]


def significant_spans(shape: bytes) -> list[slice]:
    """Two lines of one shape that agree in these say the same, at another time or step."""
    return [slice(*match.span()) for match in _TELLING.finditer(shape)]


def _line_at(text: bytes, position: int) -> tuple[bytes, int]:
    end = text.index(b"\n", position)
    return text[text.rfind(b"\n", 0, position) + 1 : end], end


def _lines_with(text: bytes, word: bytes) -> Iterator[bytes]:
    end = 0
    while (position := text.find(word, end)) >= 0:
        line, end = _line_at(text, position)
        yield line


def candidate_phrases(all_shapes: list[bytes]) -> dict[bytes, list[Phrase]]:
    """The shapes that may tell of a failure, each with the phrases that it may hold."""
    text = b"\n".join(set(all_shapes)) + b"\n"
    found: dict[bytes, list[Phrase]] = {}
    words = b" ".join(set(text.split()))  # prose has many shapes, but few words
    for trigger in _triggers():
        if trigger.longest_word in words:
            for shape in _lines_with(text, trigger.text):
                if trigger.form.search(shape):
                    found.setdefault(shape, []).extend(trigger.phrases)
    end = 0
    while match := _MESSAGE_ID.search(text, end):
        shape, end = _line_at(text, match.start())
        found.setdefault(shape, [])
    return found
