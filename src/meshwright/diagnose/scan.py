"""Read logs once, in bounded memory, and collect the failures in them."""

from __future__ import annotations

import io
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from meshwright.diagnose import prefilter, reading
from meshwright.diagnose.catalogue import Phrase
from meshwright.diagnose.findings import Finding
from meshwright.diagnose.lines import Line, outer_writer, read_line, writer_of
from meshwright.diagnose.ranking import causes_first, earliest_first
from meshwright.diagnose.tracebacks import OPENING, Traceback

_MOST_FINDINGS = 200
"""Of those that the catalogue does not name. It has only so many of its own."""
_MOST_WRITERS = 4096
_WINDOW_BYTES = 4000
_SHORT_BYTES = 1 << 14
_REPEATS_READ = 100
"""A line that says the same more often than this is only counted."""
_TRACEBACK_LINES = 2000
_AFTERMATH_LINES = 500


@dataclass(slots=True)
class _Repeats:
    count: int = 0
    began: Finding | None = None
    """What the last of them that was read was the first line of."""


class Scan:
    """Give it each log with `read`, then ask for the `findings`."""

    def __init__(self) -> None:
        self.lines = 0
        self.omitted = 0
        """Reports that there was no room to keep."""
        self.short_text: str | None = ""
        """All that was read, unless that is more than a list of codes would be."""
        self._kept: dict[Hashable, Finding] = {}
        self._open: dict[str | None, Finding] = {}
        self._latest: Finding | None = None
        self._tracebacks: dict[str | None, Traceback] = {}
        self._repeats: dict[int, _Repeats] = {}
        self._lost_peer: dict[str, int] = {}
        self._behind: dict[str | None, tuple[str | None, int | None]] = {}
        """The writer and the rank that torch last named behind another tag."""
        self._wanted: tuple[int, str | None] | None = None
        """The position and the writer of the line in which torch is about to repeat NCCL's last warning."""
        self._name, self._start = "", 0
        self._rank: int | None = None

    def read(self, file: io.BufferedReader, name: str, rank: int | None = None) -> None:
        """`rank` is that of the whole file, if it is one rank's."""
        self._name, self._rank, self._start = name, rank, self.lines
        unfinished = has_line_feeds = False
        try:
            for block in reading.blocks(file):
                # Lines are numbered as an editor would: a CR counts only in a file that has no LF.
                if not has_line_feeds and b"\n" in block:
                    has_line_feeds, self._start = True, self.lines
                block = block if has_line_feeds else block.replace(b"\r", b"\n")
                self._read_block(block)
                self._keep_if_short(block)
                self.lines += block.count(b"\n")
                unfinished = not block.endswith(b"\n") if block else unfinished
        finally:
            self.lines += unfinished
            for writer in list(self._open):
                self._close(writer)
            self._count_repeats()
            self._tracebacks.clear()
            self._lost_peer.clear()
            self._behind.clear()

    def findings(self) -> list[Finding]:
        return causes_first(self._kept.values())

    def _keep_if_short(self, block: bytes) -> None:
        if self.short_text is not None and len(self.short_text) + len(block) <= _SHORT_BYTES:
            self.short_text += block.decode(errors="replace")
        else:
            self.short_text = None

    def _read_block(self, block: bytes) -> None:
        shapes = prefilter.shapes(block)
        suspects = prefilter.candidate_phrases(shapes)
        if not (suspects or self._tracebacks or self._wanted):
            return
        spans = {
            shape: prefilter.significant_spans(shape) for shape in suspects if len(shape) <= _WINDOW_BYTES
        }
        position, end, counted = self.lines + 1, -1, 0
        for shape in shapes:
            start, end = end + 1, end + 1 + len(shape)
            if shape not in suspects and not ((self._tracebacks or self._wanted) and shape):
                continue
            line, repeats = block[start:end], None
            if shape in spans and not self._tracebacks:
                repeats = self._repeats_of(hash((shape, *[line[span] for span in spans[shape]])))
                if repeats.count > _REPEATS_READ and b"Traceback" not in line:
                    continue
            position, counted = position + block.count(b"\n", counted, start), start
            if len(line) > _WINDOW_BYTES:
                self._read_long_line(line, position)
            else:
                self._read_line(line.decode(errors="replace"), suspects.get(shape), position)
            if (
                repeats
                and repeats.count == _REPEATS_READ
                and self._latest
                and self._latest.position == position
            ):
                repeats.began = self._latest

    def _repeats_of(self, key: int) -> _Repeats:
        repeats = self._repeats.get(key)
        if repeats is None:
            if len(self._repeats) >= _MOST_WRITERS:
                self._count_repeats()
            repeats = self._repeats[key] = _Repeats()
        repeats.count += 1
        return repeats

    def _count_repeats(self) -> None:
        for repeats in self._repeats.values():
            if repeats.began and repeats.count > _REPEATS_READ:
                self._kept.get(repeats.began.identity, repeats.began).count += repeats.count - _REPEATS_READ
        self._repeats.clear()

    def _read_long_line(self, line: bytes, position: int) -> None:
        for window in reading.windows(line, _WINDOW_BYTES):
            candidates = next(iter(prefilter.candidate_phrases(prefilter.shapes(window)).values()), None)
            self._read_line(window.decode(errors="replace"), candidates, position)

    def _read_line(self, text: str, candidates: Sequence[Phrase] | None, position: int) -> None:
        exception = None
        is_wanted = self._wanted is not None and self._wanted == (position, writer_of(text)[0])
        self._wanted = (position + 1, writer_of(text)[0]) if text.rstrip().endswith("Last error:") else None
        if (column := text.find(OPENING)) >= 0 and not text[column + len(OPENING) :].strip():
            writer = writer_of(text)[0]
            self._close(writer)
            if len(self._tracebacks) < _MOST_WRITERS:
                self._tracebacks[writer] = Traceback(column, position)
            return
        if self._tracebacks:
            oldest = next(iter(self._tracebacks))
            if position - self._tracebacks[oldest].start > _TRACEBACK_LINES:
                del self._tracebacks[oldest]
            writer = writer_of(text)[0]
            if traceback := self._tracebacks.get(writer):
                if traceback.takes_frame(text):
                    return
                if exception := traceback.exception_in(text):
                    del self._tracebacks[writer]
        is_suspect = candidates is not None or exception or is_wanted
        if is_suspect and (line := read_line(text, candidates or (), exception, is_wanted)):
            self._take(line, position)

    def _take(self, line: Line, position: int) -> None:
        # Only the first line of a message may have torch's tag, or any tag.
        if (outer := outer_writer(line.text)) is None:
            line.writer, line.rank = self._behind.get(line.writer, (line.writer, line.rank))
        elif outer in self._behind or len(self._behind) < _MOST_WRITERS:
            self._behind[outer] = line.writer, line.rank
        finding = self._open.get(line.writer) if line.writer else self._latest
        if finding is None or not finding.continues_with(line, position):
            if not (line.exception or line.codes or line.failures):
                return
            self._close(line.writer)
            if len(self._open) >= _MOST_WRITERS:
                self._close(next(iter(self._open)))
            lost_at = self._lost_peer.get(self._process(line.writer))
            finding = self._open[line.writer] = Finding(
                self._name,
                position - self._start,
                position,
                rank=self._rank if line.rank is None else line.rank,
                exception=line.exception,
                is_warning=line.is_warning,
                after_lost_peer=lost_at is not None and position - lost_at < _AFTERMATH_LINES,
                writer=line.writer,
            )
        finding.add(line, position)
        self._latest = finding

    def _process(self, writer: str | None) -> str:
        """Empty where lines may be anybody's."""
        return writer or ("" if self._rank is None else f"rank {self._rank}")

    def _close(self, writer: str | None) -> None:
        finding = self._open.pop(writer, None)
        if finding is None:
            return
        if finding is self._latest:
            self._latest = None
        failure, process = finding.failure, self._process(writer)
        lost_peer = failure and failure.role == "peer" and not finding.is_warning
        if lost_peer and process and len(self._lost_peer) < _MOST_WRITERS:
            self._lost_peer[process] = finding.last_position
        finding.ranks = set() if finding.rank is None else {finding.rank}
        identity = finding.identity
        if earlier := self._kept.get(identity):
            first, second = earliest_first([earlier, finding])
            first.count += second.count
            if len(earlier.ranks) < _MOST_WRITERS:
                earlier.ranks |= finding.ranks
            first.ranks = earlier.ranks
            self._kept[identity] = first
        elif (failure and failure.role != "symptom") or self._has_room(finding):
            self._kept[identity] = finding
        else:
            self.omitted += 1

    def _has_room(self, finding: Finding) -> bool:
        # Warnings and consequences fill only half, so that they never crowd out a cause.
        return len(self._kept) < _MOST_FINDINGS // (1 if finding.standing == "cause" else 2)


def scan_text(text: str, rank: int | None = None) -> list[Finding]:
    scan = Scan()
    scan.read(io.BufferedReader(io.BytesIO(text.encode(errors="replace"))), "", rank)
    return scan.findings()
