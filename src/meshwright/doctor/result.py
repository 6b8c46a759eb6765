"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

from meshwright.diagnose.scan import scan_text

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    subject: str
    status: Status
    detail: str
    remedy: str | None = None


def diagnosed(subject: str, status: Status, detail: str, log: str, otherwise: str) -> Check:
    """With the remedy for the first known failure in `log`, or `otherwise`."""
    failures = [finding.failure for finding in scan_text(log) if finding.standing != "warning"]
    # That a rank lost its peer, or was stopped, is no news to the one who stopped it.
    known = next((each for each in failures if each and each.key not in ("stopped", "peer-gone")), None)
    return Check(subject, status, detail, f"{known.cause} {known.remedy}" if known else otherwise)
