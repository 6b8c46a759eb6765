"""Turn a log of any size into blocks of whole lines, without colour codes."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator

BLOCK_BYTES = 1 << 20
_OVERLAP_BYTES = 1 << 10
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ESCAPES = re.compile(rb"\x1b(?:\[[0-9;:?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(?:\x07|\x1b\\)|[()][A-Z0-9])")
_NO_BREAK_SPACE = "\u00a0".encode()  # in a log that was copied from a web page
# How JSON, syslog and `cat -v` spell the escape character.
_SPELLED_ESCAPES = (rb"\u001b[", rb"\x1b[", b"#033[", b"^[[")


def _chunks(file: io.BufferedIOBase) -> Iterator[bytes]:
    """In UTF-8, or in another encoding that has ASCII as it is. Every pattern is ASCII."""
    chunk = file.read(BLOCK_BYTES)
    encoding = next((name for mark, name in _MARKS.items() if chunk.startswith(mark)), None)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    chunk = chunk.removeprefix(codecs.BOM_UTF8)
    while chunk:
        # Dropping NULs takes care of the holes that rotation leaves, and of UTF-16 that has no mark.
        yield (decoder.decode(chunk).encode() if decoder else chunk).replace(b"\0", b"")
        chunk = file.read(BLOCK_BYTES)


def _plain(block: bytes) -> bytes:
    for spelling in _SPELLED_ESCAPES:
        if spelling[:1] in block:
            block = block.replace(spelling, b"\x1b[")
    if not block.isascii():
        block = block.replace(_NO_BREAK_SPACE, b" ")
    block = _ESCAPES.sub(b"", block) if b"\x1b" in block else block
    return block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n") if b"\r" in block else block


def blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """CRLF becomes LF. A CR that is left ends a line, or starts it again as a progress bar does."""
    rest = b""
    for chunk in _chunks(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file):
        text = rest + chunk
        # A CR at the very end may be half of a CRLF.
        end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -2)) + 1
        block, rest = text[:end], text[end:]
        if len(rest) > BLOCK_BYTES:  # an endless line: its pieces overlap, so that no message is cut
            cut = rest.rfind(b" ", -_OVERLAP_BYTES // 2)
            block, rest = block + (rest if cut < 0 else rest[:cut]), rest[-_OVERLAP_BYTES:]
        yield _plain(block)
    yield _plain(rest)


def windows(line: bytes, size: int) -> Iterator[bytes]:
    """A long line in overlapping pieces, so that no pattern has far to search."""
    start = 0
    while len(line) - start > size:
        end = start + size
        cut = line.rfind(b" ", end - _OVERLAP_BYTES // 2, end)  # not in the middle of a number
        yield line[start : end if cut < 0 else cut]
        start = end - _OVERLAP_BYTES
    yield line[start:]
