"""The results of `meshwright kernels`, each as lines of text and as one JSON object."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright.kernels.build_result import STATUSES, Outcome

if TYPE_CHECKING:
    from meshwright.kernels.ascend.file_types import Finding
    from meshwright.kernels.inventory import Inventory
    from meshwright.kernels.targets import Target

_UNVERIFIED = "These are predicted from the plan. That torch_npu dispatches the same kernels is unverified."


def inventory_json(inventory: Inventory) -> dict[str, Any]:
    kernels = [
        use.what.to_json() | {"count": use.count, "ranks": sorted(use.ranks)} for use in inventory.kernels
    ]
    return {"kernels": kernels, "missing": _missing_json(inventory)}


def inventory_lines(inventory: Inventory, target: Target, mode: str, is_training: bool) -> Iterator[str]:
    calls = sum(use.count for use in inventory.kernels)
    ranks = {rank for use in inventory.kernels for rank in use.ranks}
    formats = f" ({mode} formats)" if target.kind == "ascend" else ""
    yield (
        f"{_counted(len(inventory.kernels), 'kernel')} for {target}{formats}, which "
        f"{_counted(len(ranks), 'rank')} call {_counted(calls, 'time')} in a "
        f"{'forward pass' if is_training else 'step'}."
    )
    for operator, group in itertools.groupby(inventory.kernels, lambda use: use.what.operator):
        uses = list(group)
        yield ""
        yield f"{operator}: {_counted(len(uses), 'kernel')}, {_counted(sum(u.count for u in uses), 'call')}"
        yield from (f"  {use.count:>6} x {use.what.name}  {use.what.signature()}" for use in uses)
    yield from _missing_lines(inventory, target)
    if target.kind == "ascend":
        yield from ("", _UNVERIFIED)


def build_json(
    outcomes: Sequence[Outcome], tools: Sequence[Outcome], inventory: Inventory | None, folder: Path
) -> dict[str, Any]:
    counts = Counter(outcome.status for outcome in outcomes)
    return {
        "ok": not has_failed([*outcomes, *tools]),
        "folder": str(folder),
        **{status: counts[status] for status in STATUSES if status != "skipped"},
        "kernels": [vars(outcome) for outcome in outcomes],
        "tools": [vars(outcome) for outcome in tools],
        "missing": _missing_json(inventory) if inventory else [],
    }


def build_lines(
    outcomes: Sequence[Outcome],
    tools: Sequence[Outcome],
    inventory: Inventory | None,
    folder: Path,
    target: Target,
) -> Iterator[str]:
    counts = Counter(outcome.status for outcome in outcomes)
    tally = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    yield f"Kernels for {target}: {tally or 'there is nothing to build'}. Folder: {folder}"
    yield from (f"  {outcome_line(each)}" for each in outcomes if each.status in ("unsupported", "failed"))
    yield from map(outcome_line, tools)
    if inventory:
        yield from (*_missing_lines(inventory, target), "", _UNVERIFIED)


def outcome_line(outcome: Outcome) -> str:
    return f"{outcome.name}: {outcome.status}" + f" ({outcome.detail})" * bool(outcome.detail)


def has_failed(outcomes: Sequence[Outcome]) -> bool:
    return any(outcome.status == "failed" for outcome in outcomes)


def finding_json(finding: Finding) -> dict[str, Any]:
    return {
        "ok": True,
        "kind": finding.kind,
        "description": finding.description,
        "soc": finding.soc,
        "kernels": [kernel.to_json() for kernel in finding.kernels],
        "call": finding.call and vars(finding.call),
    }


def finding_lines(finding: Finding) -> Iterator[str]:
    yield f"This is {finding.description}" + (f" ({finding.soc})." if finding.soc else ".")
    yield from (f"  {kernel.operator}{kernel.signature()}" for kernel in finding.kernels)
    if finding.call:
        yield from ("", *finding.call.lines())


def _missing_json(inventory: Inventory) -> list[dict[str, Any]]:
    return [vars(use.what) | {"count": use.count, "ranks": sorted(use.ranks)} for use in inventory.missing]


def _missing_lines(inventory: Inventory, target: Target) -> Iterator[str]:
    if inventory.missing:
        yield from ("", f"No kernel for {target}:")
        yield from (f"  {use.count:>6} x {use.what.operator}: {use.what.reason}" for use in inventory.missing)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
