"""The last lines of a failed job. The cause comes last, where the eye lands."""

import signal
from collections.abc import Sequence

from meshwright.diagnose.outcome import Outcome, findings_in
from meshwright.support.units import format_bytes

# Of these failures the launcher knows more than any text can tell.
_KNOWN_BETTER = ("shared-memory", "killed", "peer-gone", "rank-error", "stopped", "aborted")


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def summarize(cause: Outcome, outcomes: Sequence[Outcome]) -> list[str]:
    """One message for each way in which the other ranks ended, then the cause and its own traceback."""
    fates: dict[str, list[Outcome]] = {}
    for outcome in outcomes:
        if outcome is not cause:
            fates.setdefault(_fate(outcome, cause), []).append(outcome)
    messages = [f"{_names(group)} {fate}" for fate, group in fates.items()]
    words = f"\n{cause.last_words}" if cause.last_words and not cause.lost else ""
    return [*messages, f"first failure: {cause} {_ending(cause)}{words}", *_hints(cause, outcomes)]


def _names(group: Sequence[Outcome]) -> str:
    if len(group) == 1:
        return str(group[0])
    more = f" and {len(group) - 8} more" if len(group) > 8 else ""
    return ", ".join(outcome.name for outcome in group[:8]) + f"{more} each"


def _ending(outcome: Outcome) -> str:
    if outcome.lost:
        return f"is gone: {outcome.lost}"
    if outcome.ended_by_exception or outcome.code is None:
        return "raised an exception"
    if outcome.code < 0:
        return f"was killed by {signal_name(-outcome.code)}, which the launcher did not send"
    return f"exited with code {outcome.code}"


def _fate(outcome: Outcome, cause: Outcome) -> str:
    if outcome.failed_at is None:
        if outcome.code is None:
            return "did not stop"
        return "was stopped by the launcher, as a consequence" if outcome.stopped else "exited with code 0"
    if outcome.lost:
        return _ending(outcome)
    line = outcome.refusal or outcome.error_line
    if line and line == cause.error_line:
        return "failed with the same error"
    quoted = f": {line[:200]}" if line else ""
    if outcome.lost_a_peer:
        return f"lost its peer, as a consequence{quoted}"
    return f"{_ending(outcome)}, probably as a consequence{quoted}"


def explained(text: str, but: Sequence[str] = ()) -> list[str]:
    """What `meshwright explain` knows of the first cause in one process's words, as one message or none."""
    from meshwright.diagnose.formatting import explanation

    for finding in findings_in(text):
        if finding.standing != "warning" and (lines := explanation(finding)):
            return [] if finding.failure and finding.failure.key in but else ["\n".join(lines)]
    return []


def _names_a_cause(text: str) -> bool:
    return any(each.failure and each.failure.role == "cause" for each in findings_in(text)[:1])


def _hints(cause: Outcome, outcomes: Sequence[Outcome]) -> list[str]:
    # A library that fails on a thread of its own prints why, and raises only that something went wrong.
    printed_before = any(words in cause.error_line for words in ("reported as above", "NCCL", "HCCL"))
    hints = explained(cause.last_words, _KNOWN_BETTER)
    if printed_before and not _names_a_cause(cause.last_words) and _names_a_cause(cause.stderr_tail):
        hints = explained(cause.stderr_tail, _KNOWN_BETTER)
    named = {finding.failure.key for finding in findings_in(cause.last_words) if finding.failure}
    # A shell that wraps the worker turns the signal into 128 + its number.
    if cause.oom_killed and (cause.exit_code == 128 + signal.SIGKILL or "Killed" in cause.last_words):
        hints.append(
            "The host ran out of memory: the control group's oom_kill count rose. "
            "Use fewer workers or data loaders, a smaller batch, or a higher memory limit."
        )
    elif cause.code == -signal.SIGKILL and not cause.stopped:
        hints.append(
            "A user, a scheduler or the kernel sent it. dmesg and the scheduler's log may say which."
        )
    if cause.exit_code == 128 + signal.SIGBUS or "shared-memory" in named:
        size = ""
        if cause.shared_memory:
            total, free = map(format_bytes, cause.shared_memory)
            size = f" /dev/shm holds {total} ({free} free)."
        hints.append(
            f"This often means that shared memory ran out.{size} Raise it with docker run --shm-size=8g, "
            "an emptyDir with medium: Memory in Kubernetes, or mount -o remount,size=8g /dev/shm."
        )
    if cause.lost_a_peer:
        left = [outcome for outcome in outcomes if outcome.code == 0 and not outcome.stopped]
        hints.append(
            f"This error follows from another rank's absence: {_names(left)} exited with code 0 too early."
            if left
            else "This error follows from another rank's absence, and no rank here failed before it. "
            "Look at the job's other nodes, or for a rank that is stuck (--timeout shows where)."
        )
    return hints
