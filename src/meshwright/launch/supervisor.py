"""See one attempt at a job through: pass its output on, decide when it is over, and say why."""

import contextlib
import os
import queue
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from meshwright.diagnose.outcome import first_failure
from meshwright.diagnose.summary import explained, signal_name, summarize
from meshwright.launch import signals
from meshwright.launch.console import Console
from meshwright.launch.job import USUAL_GRACE_SECONDS, Job
from meshwright.launch.local_group import TEARDOWN_SECONDS
from meshwright.launch.logs import Logs
from meshwright.launch.network import host_and_port
from meshwright.launch.worker_group import Event, Finished, Output, Rendezvous, WorkerGroup
from meshwright.launch.worker_monitor import WorkerMonitor

TIMED_OUT = 124  # as timeout(1) has it
# After a failure, how long the others get to show theirs; longer if the first one heard is a consequence.
_SETTLE_SECONDS = 0.5
_FIND_CAUSE_SECONDS = 4
# How long a rank may take to exit after an exception, or to finish joining after another has left.
_LINGER_SECONDS = 5
_STACK_SECONDS = 3
BRIEF_GRACE_SECONDS = 3  # the part of the grace period that every process gets


class Verdict(NamedTuple):
    code: int
    restartable: bool = False


class Supervisor:
    """Events arrive on the group's thread, which writes the output. Decisions are made on the caller's."""

    def __init__(
        self,
        job: Job,
        worker_group: WorkerGroup,
        rendezvous: Rendezvous,
        console: Console,
        logs: Logs,
        deadline: float | None,
    ) -> None:
        self._job, self._group, self._console, self._logs = job, worker_group, console, logs
        self._rendezvous, self._deadline = rendezvous, deadline
        self._monitors = {worker.rank: WorkerMonitor(worker) for worker in worker_group.workers}
        self._ranks = [monitor for rank, monitor in self._monitors.items() if rank is not None]
        self._outcomes = [monitor.outcome for monitor in self._monitors.values()]
        self._wake: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._signals: list[int] = []
        self._stacks_wanted = False
        self._finished: Finished | None = None

    def run(self) -> Verdict:
        for worker in self._group.workers:
            self._logs.begin(worker)
        self._console.muted = False
        with signals.handled_by(self._wake.put, self._job.stop_signals):
            self._group.start(self._on_event)
            while not self._wait(self._over):
                self._stacks_wanted = False
                for message in self._stacks():
                    self._console.say(message)
            verdict = self._conclude()
        if self._console.lost:
            self._console.say(f"the output is incomplete: {self._console.lost}. Write it somewhere else.")
            return Verdict(1)
        return verdict

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Finished):
            for worker in self._group.workers:
                self._logs.flush(worker)
                self._console.flush(worker)
            self._finished = event
        elif isinstance(event, Output):
            self._on_output(self._monitors[event.rank], event)
            if event.stream != "report" and not self._console.broken:
                return
        else:
            monitor = self._monitors[event.rank]
            self._console.flush(monitor.worker)
            monitor.ended(event)
        self._wake.put(None)

    def _on_output(self, monitor: WorkerMonitor, output: Output) -> None:
        if output.stream != "report":
            self._logs.write(monitor.worker, output.stream, output.data)
            self._console.show(monitor.worker, output.stream, output.data)
            if output.stream == "stderr":
                monitor.wrote_stderr(output.data)
            return
        for report in monitor.reported(output.data):
            # These are not printed by the worker, but its log must have them.
            unprinted = report.get("refusal") or (self._job.passthrough and report.get("exception"))
            if unprinted:
                self._logs.write(monitor.worker, "stderr", f"{unprinted}\n".encode(errors="backslashreplace"))
            if "refusal" in report:
                self._console.muted = True

    def _wait(self, done: Callable[[], object], seconds: float | None = None) -> bool:
        """Until `done`. It gives up after `seconds`, or without them when stacks are asked for."""
        end = None if seconds is None else time.monotonic() + seconds
        while not done():
            if self._stacks_wanted if end is None else time.monotonic() > end:
                return False
            with contextlib.suppress(queue.Empty):
                signum = self._wake.get(timeout=0.1)
                if signum in signals.SHOWING_STACKS and signum not in self._job.stop_signals:
                    self._stacks_wanted = True
                elif signum is not None:
                    self._signals.append(signum)
        return True

    def _over(self) -> bool:
        return bool(
            self._signals
            or self._console.broken
            or self._all_exited()
            or self._has_failed()
            or self._deserted()
            or self._timed_out()
        )

    def _all_exited(self) -> bool:
        return not any(monitor.outcome.running for monitor in self._ranks)

    def _timed_out(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def _has_failed(self) -> bool:
        for monitor in self._monitors.values():
            if monitor.outcome.failed_at is not None:
                # After an exception a rank gets time to clean up, unless it hangs in doing so.
                lingering = (
                    monitor.raised_at is not None and time.monotonic() < monitor.raised_at + _LINGER_SECONDS
                )
                if not (lingering and monitor.outcome.running):
                    return True
        return False

    def _deserted(self) -> bool:
        """Whether ranks are waiting at the rendezvous for one that has exited without ever coming."""
        return any(
            monitor.outcome.code == 0 and not monitor.reached_store for monitor in self._ranks
        ) and any(
            monitor.outcome.running
            and (waiting := monitor.waiting)
            and time.monotonic() > waiting[1] + _LINGER_SECONDS
            for monitor in self._ranks
        )

    def _conclude(self) -> Verdict:
        if self._signals:
            signum = self._signals.pop(0)
            self._stop(signum, on_request=True)
            if not self._job.passthrough:
                self._console.say(f"stopped by {signal_name(signum)}")
            return Verdict(128 + signum)
        if self._console.broken:
            self._stop(signal.SIGTERM)
            return Verdict(128 + signal.SIGPIPE)
        if first_failure(self._outcomes):
            return self._conclude_failure()
        if self._all_exited():
            self._stop(signal.SIGTERM)  # a scheduler, and whatever the workers left behind
            return Verdict(0)
        return self._conclude_hang()

    def _conclude_failure(self) -> Verdict:
        def cause_known() -> bool:
            cause = first_failure(self._outcomes)
            return bool(self._signals) or self._all_exited() or (cause is not None and not cause.lost_a_peer)

        self._wait(cause_known, _FIND_CAUSE_SECONDS)
        self._wait(self._all_exited, _SETTLE_SECONDS)
        self._stop(self._job.failure_signal)
        cause = first_failure(self._outcomes)
        assert cause is not None
        if cause.refusal is not None:
            for message in (cause.refusal, *explained(cause.refusal)):
                self._console.say(message)
            return Verdict(2)
        self._report(summarize(cause, self._outcomes))
        return Verdict(cause.exit_code, restartable=not self._signals)

    def _conclude_hang(self) -> Verdict:
        timed_out = self._timed_out()
        messages = self._stacks()
        if timed_out:
            messages.append(f"timed out after {self._job.timeout_seconds:g} s")
        if (rendezvous := self._rendezvous).nodes > 1:
            place = host_and_port(rendezvous.address, rendezvous.port)
            messages.append(
                f"the {rendezvous.nodes} nodes meet at {place}, which each of them must be able to reach"
            )
        for monitor in self._ranks:
            if monitor.outcome.running and (waiting := monitor.waiting):
                messages.append(f"{monitor.outcome} is waiting at {waiting[0]} for all ranks to join")
        for monitor in self._ranks:
            if monitor.outcome.code == 0:
                early = "while others still ran" if monitor.reached_store or timed_out else "without joining"
                messages.append(f"missing: {monitor.outcome} exited with code 0 {early}")
        self._stop(signal.SIGTERM)
        self._report(messages)
        return Verdict(TIMED_OUT) if timed_out else Verdict(1, restartable=not self._signals)

    def _report(self, messages: list[str]) -> None:
        for message in (f"each rank's log is in {self._logs.keep()}", *messages):
            self._console.say(message)

    def _stacks(self) -> list[str]:
        running = [monitor for monitor in self._monitors.values() if monitor.outcome.running]
        for monitor in running:
            monitor.stack = []
        self._group.ask_for_stacks()
        # A stack comes in many small writes, with no mark at its end.
        self._wait(
            lambda: all(w.stack and time.monotonic() > w.heard_at + 0.3 for w in running), _STACK_SECONDS
        )
        return [
            f"stack of {monitor.outcome}:\n" + "\n".join(monitor.stack)
            if monitor.stack
            else f"{monitor.outcome} gave no stack: it is suspended, stuck in a driver, or not running Python"
            for monitor in running
        ]

    def _stop(self, signum: int, *, on_request: bool = False) -> None:
        for monitor in self._monitors.values():
            monitor.stopping = True
        self._console.muted |= self._job.passthrough
        self._allow_grace(signum, on_request)
        if not self._finished:
            self._group.stop(signal.SIGKILL, 0)  # the time is up, or a second Ctrl-C will not wait for it
            self._wait(lambda: self._finished, TEARDOWN_SECONDS)
        self._console.restore()
        if self._finished is None:
            left = [str(outcome) for outcome in self._outcomes if outcome.running]
            self._console.say(
                f"could not confirm the end of {', '.join(left) or 'all that the workers started'}"
            )
        elif self._finished.survivors:
            self._console.say(f"could not kill {', '.join(self._finished.survivors)}; a driver may be stuck")

    def _allow_grace(self, signum: int, on_request: bool) -> None:
        def over() -> object:
            return self._finished or signal.SIGINT in self._signals

        grace = self._job.grace_seconds
        brief = min(grace, BRIEF_GRACE_SECONDS)
        # The usual period is long so that a checkpoint fits. A job that ends by itself waits that long only
        # for processes that act on the signal, and one that has succeeded does not even wait for those.
        usual = grace == USUAL_GRACE_SECONDS
        if usual and not on_request and all(monitor.outcome.code == 0 for monitor in self._ranks):
            grace = brief
        self._group.stop(signum, grace)
        if self._wait(over, brief) or grace == brief:
            return
        # What a shell script runs in the background ignores Ctrl-C.
        interrupted = signum == signal.SIGINT and self._all_exited()
        if usual and (interrupted or not (on_request or self._signals)):
            self._group.hurry()
        if not self._wait(over, min(grace - brief, _SETTLE_SECONDS)) and (
            os.isatty(2) or (self._job.passthrough and on_request)
        ):
            self._console.say(f"the workers have {grace:g} s to stop; Ctrl-C kills them now")
        self._wait(over, grace - brief - _SETTLE_SECONDS)
