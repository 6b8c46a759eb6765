"""Keep track of one worker from its output, its reports and its exit."""

import contextlib
import json
import time
from typing import Any

from meshwright.diagnose.outcome import Outcome
from meshwright.launch.worker_group import Exited, Lost, Worker

_TAIL_BYTES = 1 << 15


class WorkerMonitor:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.outcome = Outcome(worker.name, worker.host, worker.device)
        self.stack: list[str] = []
        self.heard_at = 0.0
        self.raised_at: float | None = None
        """When it reported an exception that it will not survive."""
        self.reached_store = False
        self.waiting: tuple[str, float] | None = None
        """The address at which it waits for all other ranks, and since when."""
        self.stopping = False
        """Once the launcher has told it to stop, nothing that it does is a failure of its own."""
        self._stderr = b""
        self._reports = b""

    def wrote_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_TAIL_BYTES:]

    def reported(self, data: bytes) -> list[dict[str, Any]]:
        """Take in a piece of the report pipe, which carries lines of JSON and, between them, stacks."""
        self.heard_at = time.monotonic()
        *lines, self._reports = (self._reports + data).split(b"\n")
        reports = []
        for line in lines:
            if line.startswith(b"{"):
                with contextlib.suppress(ValueError):  # a stack can land in the middle of one
                    reports.append(json.loads(line))
            elif line:
                self.stack.append(line.decode(errors="replace"))
        for report in reports:
            self._note(report)
        return reports

    def _note(self, report: dict[str, Any]) -> None:
        if "waiting" in report:
            self.reached_store = True
            whole_job = str(report.get("world_size")) == self.worker.env.get("WORLD_SIZE")
            self.waiting = (report["waiting"], self.heard_at) if whole_job else None
        elif "refusal" in report and not self.stopping:
            self.outcome.refusal = report["refusal"]
            self._fail()
        elif "exception" in report and not self.stopping:
            self.outcome.exception = report["exception"]
            if report["fatal"]:
                self.raised_at = self.heard_at
                self._fail()

    def ended(self, event: Exited | Lost) -> None:
        outcome = self.outcome
        outcome.stderr_tail = self._stderr.decode(errors="replace")
        if isinstance(event, Lost):
            outcome.lost = event.reason
            self._fail()
            return
        outcome.code, outcome.stopped = event.code, event.stopped
        outcome.oom_killed, outcome.shared_memory = event.oom_killed, event.shared_memory
        if event.code and not event.stopped:
            self._fail()

    def _fail(self) -> None:
        self.outcome.failed_at = self.outcome.failed_at or time.monotonic()
