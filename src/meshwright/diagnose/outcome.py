"""How each process of a job ended, and which ending came first in the order of cause and effect."""

import functools
import math
import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from meshwright.diagnose.tracebacks import OPENING

if TYPE_CHECKING:
    from meshwright.diagnose.findings import Finding


@functools.lru_cache(maxsize=1024)
def findings_in(text: str) -> "list[Finding]":
    """In one process's words. The supervisor asks again and again while it waits."""
    from meshwright.diagnose.scan import scan_text  # a job that succeeds never pays for this

    return scan_text(text, rank=0)


@dataclass
class Outcome:
    """What is known about one process. The supervisor fills it in as the job runs."""

    name: str
    host: str
    device: str | None
    code: int | None = None
    """Negative for a signal, and `None` while it runs."""
    stopped: bool = False
    """Whether it was the launcher that ended it."""
    failed_at: float | None = None
    """When the first sign of its failure reached the launcher."""
    exception: str | None = None
    refusal: str | None = None
    lost: str | None = None
    """Why nothing more can be heard of it."""
    stderr_tail: str = ""
    oom_killed: bool = False
    shared_memory: tuple[int, int] | None = None
    """Total and free bytes on its host, when it ended."""

    def __str__(self) -> str:
        return f"{self.name} (host {self.host}" + (f", device {self.device})" if self.device else ")")

    @property
    def running(self) -> bool:
        return self.code is None and self.lost is None

    @property
    def last_words(self) -> str:
        """Its own traceback, or failing that the end of what it wrote to stderr."""
        if self.exception:
            return self.exception.rstrip()
        start = max(self.stderr_tail.rfind(opening) for opening in (OPENING, "Fatal Python error"))
        if self.stderr_tail.startswith("Fatal Python error: Aborted", max(start, 0)):
            # An exception in C++ is printed before the abort that it ends in.
            thrown = self.stderr_tail.rfind("terminate called", 0, start)
            start = start if thrown < 0 else thrown
        lines = self.stderr_tail[max(start, 0) :].rstrip().split("\n")
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in lines]
        # A crash lists every extension module, which says nothing about the cause.
        lines = [line for line in lines if not line.startswith("Extension modules:")]
        return "\n".join(lines[-15:] if start < 0 else lines[:80]).rstrip()

    @property
    def error_line(self) -> str:
        """The line that names the exception, or the last one."""
        lines = self.last_words.splitlines()
        named = [line for line in lines if re.match(r"(\[rank\d+\]: )?[\w.]+(Error|Exception)\b", line)]
        return (named or lines or [""])[-1].strip()

    @property
    def lost_a_peer(self) -> bool:
        # A process that is killed from outside may have been complaining about anything at the time.
        if self.lost or self.code == -signal.SIGKILL or self.refusal is not None:
            return False
        roles = {finding.failure.role for finding in findings_in(self.last_words) if finding.failure}
        return "peer" in roles and "cause" not in roles

    @property
    def ended_by_exception(self) -> bool:
        """Whether its exit status says nothing more: it was stopped, or torch aborted in shutting down."""
        return self.exception is not None and (self.stopped or self.code in (None, -signal.SIGABRT))

    @property
    def exit_code(self) -> int:
        """What a shell would report for this failure."""
        if self.refusal is not None:
            return 2
        if self.ended_by_exception or not self.code:
            return 1
        return self.code if self.code > 0 else 128 - self.code


def first_failure(outcomes: Iterable[Outcome]) -> Outcome | None:
    """The failure that the others follow from.

    Time alone misleads: a dying rank's sockets close before it is reported dead, so its peers may well be
    heard first. A lost node or a kill from outside is nobody's consequence, and a lost peer always is one.
    """

    def precedence(outcome: Outcome) -> tuple[int, float]:
        from_outside = outcome.code in (-signal.SIGKILL, -signal.SIGTERM) and not outcome.stopped
        killed = from_outside and outcome.exception is None
        order = 0 if outcome.lost else 1 if killed else 3 if outcome.lost_a_peer else 2
        return order, outcome.failed_at or math.inf

    return min(
        (outcome for outcome in outcomes if outcome.failed_at is not None), key=precedence, default=None
    )
