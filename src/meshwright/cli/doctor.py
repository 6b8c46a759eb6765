"""`meshwright doctor`: what is broken here, and how to mend it."""

import dataclasses
import json
import math
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from meshwright.cli.options import AsJson
from meshwright.errors import MeshwrightError
from meshwright.support.text import printable

if TYPE_CHECKING:
    from meshwright.doctor.result import Check

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


def doctor(
    device: Annotated[
        str | None, typer.Option(metavar="KIND", help="Check only this kind: cpu, cuda, ascend, ...")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The time that each device, and each collective, gets.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Exercise each device and a collective; say what is broken and how to mend it."""
    from meshwright.doctor.checks import examine

    if not 0 < timeout < math.inf:
        raise MeshwrightError(f"--timeout {timeout:g} is not a positive number of seconds. Try 60.")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    checks = []
    for check in examine(device, timeout):
        checks.append(check)
        if not as_json:
            _show(check)
    failed, warned = (sum(check.status == status for check in checks) for status in ("failed", "warning"))
    if as_json:
        print(json.dumps({"ok": not failed, "checks": list(map(dataclasses.asdict, checks))}, indent=2))
    else:
        verdict = f"{failed} of {len(checks)} checks failed" if failed else "No check failed"
        print(f"\n{verdict}" + (f"; {warned} warning{'s' * (warned > 1)}." if warned else "."))
    raise typer.Exit(1 if failed else 0)


def _show(check: "Check") -> None:
    first, *rest = map(printable, check.detail.expandtabs().splitlines())
    rest += [f"Remedy: {printable(check.remedy)}"] if check.remedy else []
    status = typer.style(f"{check.status:8}", fg=_COLOURS[check.status])
    typer.echo(f"{status} {check.subject}: {first}" + "".join(f"\n{'':9}{line}" for line in rest))
