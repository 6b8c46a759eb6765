"""What one line of a log says: who wrote it, when, and which codes and known failures it holds."""

import builtins
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from meshwright.diagnose import codes
from meshwright.diagnose.catalogue import Failure, Phrase
from meshwright.diagnose.codes import Code
from meshwright.support.text import printable

CODE_CONTEXT = (
    r"(?:code|ret|retval|result|status|err|error|errno|return|returned|failed|with)(?: is)?[ :=\[(\"']{0,4}"
)
"""Six digits alone may be a step, a size or a process id."""
_QUOTE_LENGTH = 400

_ACL_CODE = re.compile(CODE_CONTEXT + r"([1-9][0-9]{5})(?![0-9a-z]|\.[0-9])")
_ASCEND = re.compile(r"\bacl|npu\b|ascend|cann\b|\[func:|\brt[a-z]|error ?code is|\] [a-z]+\([0-9]+,")
_TROUBLE = re.compile(r"error|fail")
_SMALL_CODES = {
    "hccl": re.compile(
        r"hccl.{0,200}?(?:error code is |error: ?|\bret ?[=:\[] ?)([0-9]{1,3})(?![\w.-]\w|\w)"
    ),
    "cuda": re.compile(
        r"cuda(?: (?:runtime )?(?:error|failure)[ :(]+|.{0,200}? error )([0-9]{1,3})(?:[:)]| '|$| \()"
    ),
    "nccl": re.compile(r"nccl error ([0-9]{1,2})\b"),
}
_HCCL_ERRNO = re.compile(r"errno\[0x0*500([0-9a-f]{4})\]")
# JSON and `repr` spell a line's end as \n.
_MESSAGE_ID = re.compile(
    r"(?:(?<![A-Za-z0-9])|(?<=\\n))([EW][A-Z0-9][0-9]{4})(?![A-Za-z0-9])(\)?:|\[PID|  |\t)?"
)
_TORCH_NPU_CODE = re.compile(r"\bERR[0-9]{5}\b")
_CONSTANT = re.compile(r"\b(?:ACL_ERROR|HCCL_E)_\w+")
_DETAIL = re.compile(r"Possible Cause:|Solution:|\[FUNC:|TraceBack \(most")

_EXCEPTION = re.compile(
    r"(?<![^\s\]):|>\"])((?:\w{1,80}\.){0,9}(?:[A-Z]\w{0,80}(?:Error|Exception)|Exception)(?=:|\s*$)"
    r"|what\(\)(?=:))"
)
_METRIC = re.compile(r": +-?[0-9]+\.[0-9]+(?![\w.])(?! [a-zA-Z]+(?: |$))")
"""As after `MeanSquaredError`."""
_SOURCE_CODE = re.compile(
    r"""\braise [\w.]+(\(|$)|\bexcept [\w.(].{0,200}:$|File ".{1,500}", line \d"""
    r"""|\b(el)?if .{0,200}["'] (not )?in """
)
_WARNING = re.compile(
    r"\b(?<!NCCL )(?:WARN|WARNING|INFO|DEBUG)\b|Warning:|(?:^|[\[ :])[WI][0-9]{3,4} [0-9]{2}:"
    r"|(?:^|[\[ ])[WI] \S{1,200}\.c(?:pp|c):[0-9]+\]"
)
_ERROR_LEVEL = re.compile(r"\b(?:ERROR|FATAL|CRITICAL)\b")

# torch's own tag has the job's rank. One that stands before it may count only a node's ranks, or the nodes.
_TORCH_TAG = re.compile(r"\[rank([0-9]{1,6})\]:")
# How our launcher, torchrun's --tee, srun --label, mpirun and vLLM tag a rank's lines.
_RANK_TAG = re.compile(
    r"\[(?:global_)?rank[ :=_]{0,2}([0-9]{1,6})(?:[\] ,/])|^rank[ _]?([0-9]{1,6})\b|\[default([0-9]{1,6})\]:"
    r"|^ *([0-9]{1,5}): |^\[[0-9]+,([0-9]{1,6})\]<std|(?:^|[(\[])\w*Worker[ _](?:TP)?([0-9]{1,4})\b",
    re.IGNORECASE,
)
_PROCESS_TAG = re.compile(r"\(\S.{0,60}? ?pid=[0-9]+(?:, ip=[0-9.]+)?")
_RANK_NAMED = re.compile(
    r"(?:RankID:|\) local_rank: |first failure: rank |\bRank (?=[0-9]+\]))([0-9]{1,6})\b"
)
_RANK_BEFORE = re.compile(r"\b(?:global_)?rank[ :=_]{0,2}([0-9]{1,6})\b", re.IGNORECASE)
_PID = re.compile(r"(?:PID: ?|\] [A-Z]+\()([0-9]+)")
_CLOCK = r"([0-9]{2}:[0-9]{2}:[0-9]{2})(?:[.,]([0-9]{3}\.[0-9]{3}|[0-9]+))?"
_TIMES = (
    re.compile(rf"(?:([0-9]{{4}})[-/]|\b)([0-9]{{2}})[-/]([0-9]{{2}})[-T ]{_CLOCK}"),
    re.compile(rf"()\b[EWIF]([0-9]{{1,2}})([0-9]{{2}}) {_CLOCK}"),
)


@dataclass
class Line:
    text: str
    writer: str | None
    """What its tag says of the process that wrote it."""
    rank: int | None
    pid: str | None
    exception: str | None
    """The name of the exception that it reports."""
    codes: list[Code]
    failures: list[Failure]
    from_cann: bool
    is_warning: bool
    quote: str


def writer_of(text: str) -> tuple[str | None, int | None]:
    tag = _TORCH_TAG.search(text, 0, 200) or _RANK_TAG.search(text, 0, 200)
    rank = int(tag[tag.lastindex or 0]) if tag else None
    process = _PROCESS_TAG.search(text, 0, 200)
    if process and not (tag and tag.start() < process.start()):  # replicas repeat each other's ranks
        return process[0], rank
    return None if rank is None else f"rank {rank}", rank


def outer_writer(text: str) -> str | None:
    """For a line with torch's tag, the writer that the same process's lines without it have."""
    tag = _TORCH_TAG.search(text, 0, 200)
    return (writer_of(text[: tag.start()])[0] or writer_of(text)[0]) if tag else None


def time_of(text: str) -> tuple[str, str] | None:
    """The year, which may be empty, and the rest in a form that sorts."""
    for pattern in _TIMES:
        if match := pattern.search(text):
            year, month, day, clock, fraction = match.groups("")
            return year, f"{month:0>2}-{day} {clock}" + (f".{fraction.replace('.', '')}" if fraction else "")
    return None


def _codes(text: str, lower: str) -> Iterator[tuple[int, Code]]:
    for match in _ACL_CODE.finditer(lower):
        code = codes.acl_code(int(match[1]))
        ascend, trouble = _ASCEND.search(lower), _TROUBLE.search(lower)
        # A step or a size may happen to equal a code, above all a round one.
        plausible = match[1][1:] != "00000" and (trouble or match[0].startswith(("ret", "code")))
        if match[0].startswith("with") and not trouble:
            continue
        if (ascend or plausible) if code.known else (ascend and trouble):
            yield match.start(), code
    for library, pattern in _SMALL_CODES.items():
        if library in lower and (small := pattern.search(lower)) and int(small[1]):
            yield small.start(1), codes.small_code(library, int(small[1]))
    if errno := _HCCL_ERRNO.search(lower):
        yield errno.start(), codes.small_code("hccl", int(errno[1], 16))
    for match in _MESSAGE_ID.finditer(text):
        code = codes.message_id(match[1])
        if code.known or match[2]:
            yield match.start(), code
    for match in _TORCH_NPU_CODE.finditer(text):
        yield match.start(), codes.torch_npu_code(match[0])
    for match in _CONSTANT.finditer(text):
        if match[0] in codes.constants():
            yield match.start(), codes.constants()[match[0]]


def read_line(
    text: str, candidates: Sequence[Phrase], exception: str | None = None, is_wanted: bool = False
) -> Line | None:
    """`None` if it tells of no failure, unless it `is_wanted` for its place.

    `exception` is given where the line is known to end a traceback.
    """
    named = _EXCEPTION.search(text)
    if named and _METRIC.match(text, named.end()) and not hasattr(builtins, named[1]):
        named = None
    # A traceback quotes source lines, and one may well mention an error that was not raised.
    if (
        exception is None
        and (source := _SOURCE_CODE.search(text))
        and not (named and named.end() < source.start())
    ):
        return None
    lower = text.lower()
    found = list(_codes(text, lower))
    said = [
        (match.start(), failure)
        for _, pattern, failure in candidates
        if (match := pattern.search(lower)) and re.search(failure.needs, lower)
    ]
    if found or named or exception or not all(failure.fallback for _, failure in said):
        said = [(place, failure) for place, failure in said if not failure.fallback]
    detail = _DETAIL.search(text)
    places = [place for place, _ in (*found, *said)] + [match.start() for match in (named, detail) if match]
    if not places and exception is None and not is_wanted:
        return None

    first = min(places, default=0)
    writer, rank = writer_of(text)
    if rank is None and (mention := _RANK_NAMED.search(text) or _RANK_BEFORE.search(text, 0, first)):
        rank = int(mention[1])
    pid = _PID.search(text)
    labels = [code.label for _, code in found]
    is_warning = _WARNING.search(text, 0, first) and not _ERROR_LEVEL.search(text, 0, first)
    start = first - 40 if first > _QUOTE_LENGTH // 2 and len(text) > _QUOTE_LENGTH else 0
    return Line(
        text=text,
        writer=writer,
        rank=rank,
        pid=pid[1] if pid else None,
        exception=exception or (named[1] if named else None),
        codes=[code for _, code in found],
        failures=[failure for _, failure in said] + [code.failure for _, code in found if code.failure],
        from_cann=bool(detail or pid) or any(label[0] in "EW" for label in labels),
        is_warning=bool(is_warning)
        or any(failure.fallback for _, failure in said)
        or (bool(labels) and not named and all(each[0] == "W" for each in labels)),
        quote=_quote(text, start),
    )


def _quote(text: str, start: int) -> str:
    part = printable(" ".join(text[start : start + _QUOTE_LENGTH].split()))
    return ("..." if start else "") + part + ("..." if len(text) > start + _QUOTE_LENGTH else "")
