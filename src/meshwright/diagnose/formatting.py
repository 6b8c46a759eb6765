"""Findings and codes as text for a person, and as plain data."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from meshwright.diagnose.catalogue import Failure
from meshwright.diagnose.codes import Code
from meshwright.diagnose.findings import Finding
from meshwright.support.text import printable

_MOST_SHOWN = 8
_NO_CAUSE = (
    "No first cause is here: these errors follow from another, most often another rank's.\n"
    "Look in the other ranks' logs, or for a rank that wrote no error: it may have been killed, or be stuck."
)


def _advice(failure: Failure | None) -> list[str]:
    return [f"Cause: {failure.cause}", f"Remedy: {failure.remedy}"] if failure else []


def _indented(lines: Iterable[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def describe_code(code: Code) -> str:
    return printable(str(code)) + _indented(_advice(code.failure))


def explanation(finding: Finding) -> list[str]:
    """What is known about it, beyond its own words."""
    return [str(code) for code in finding.codes.values() if code.meaning] + _advice(finding.failure)


def rank_list(ranks: Collection[int]) -> str:
    """As in `ranks 0-2, 5`."""
    ordered = sorted(ranks)
    firsts = [rank for rank in ordered if rank - 1 not in ranks]
    lasts = [rank for rank in ordered if rank + 1 not in ranks]
    runs = [
        str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    ]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(runs[:12])}{', ...' * (len(runs) > 12)}"


def _place(finding: Finding) -> str:
    who = "" if finding.rank is None else f"rank {finding.rank}, "
    where = f"{printable(finding.file)}:{finding.line}" if finding.file else f"line {finding.line}"
    others = finding.ranks - {finding.rank}
    if others:
        return f"{who}{where}; also {rank_list(others)}"
    return f"{who}{where}" + (f"; {finding.count} times" if finding.count > 1 else "")


def _describe(title: str, finding: Finding, in_full: bool) -> str:
    quotes = finding.quotes if in_full else finding.quotes[:1]
    if in_full:
        known = explanation(finding) or ["This is not a known failure of a device or a collective."]
    else:
        unknown = [str(code) for code in finding.codes.values() if not code.known]
        failure = finding.failure
        labels = ", ".join(code.label for code in finding.codes.values() if code.failure is failure)
        known = (
            [*unknown, f"{labels}: {failure.cause}".removeprefix(": ")] if failure else explanation(finding)
        )
    return f"{title} ({_place(finding)}):" + _indented([*(f"> {quote}" for quote in quotes), *known])


def describe_findings(findings: Sequence[Finding], lines: int, omitted: int) -> str:
    """The first cause leads, with its remedy."""
    if not findings:
        return (
            f"No known error in {lines:,} line{'s' * (lines != 1)}. The cause is unknown: if the job failed, "
            "look at its other logs, or run `meshwright doctor`."
        )
    first = findings[0].standing
    sections = {"cause": [], "consequence": [_NO_CAUSE], "warning": ["There are only warnings."]}[first]
    if first != "warning":  # a launcher warns of each step that it takes after a failure
        findings = [each for each in findings if not (each.is_warning and each.is_aftermath)]
    for standing, title in (("cause", "Other error"), ("consequence", "Consequence"), ("warning", "Warning")):
        group = [finding for finding in findings if finding.standing == standing]
        omitted += sum(finding.count for finding in group[_MOST_SHOWN:])
        for finding in group[:_MOST_SHOWN]:
            leads = finding is findings[0] and standing == "cause"
            sections.append(_describe("First cause" if leads else title, finding, standing == first))
    if omitted:
        sections.append(f"{omitted:,} more reports are not shown.")
    return "\n\n".join(sections)


def _advice_data(failure: Failure | None) -> dict[str, Any]:
    return {"cause": failure and failure.cause, "remedy": failure and failure.remedy}


def code_data(code: Code) -> dict[str, Any]:
    data = {"code": code.label, "name": code.name, "meaning": code.meaning, "known": code.known}
    return data | _advice_data(code.failure)


def finding_data(finding: Finding) -> dict[str, Any]:
    return {
        "standing": finding.standing,
        "file": finding.file or None,
        "line": finding.line,
        "rank": finding.rank,
        "ranks": sorted(finding.ranks),
        "count": finding.count,
        "text": finding.quotes,
        "codes": [code_data(code) for code in finding.codes.values()],
        **_advice_data(finding.failure),
    }
