"""Run commands side by side, each with a time limit. A stuck driver costs one child, never the doctor."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Besides what it inherits."""


@dataclass(frozen=True)
class Ended:
    code: int | None
    """`None` if its time ran out."""
    stdout: str
    stderr: str


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
    return file.read(_TAIL_BYTES).decode(errors="replace")


def _kill(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        # A process that is stuck inside a driver ignores even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)


def _together(commands: Sequence[Command], seconds: float) -> list[Ended]:
    with contextlib.ExitStack() as stack:
        started = []
        for command in commands:
            # Files, since a pipe would fill up, or be held open by a child's child.
            stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            child = subprocess.Popen(
                command.words,
                env={**os.environ, **command.env},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
            stack.callback(_kill, child)
            started.append((child, stdout, stderr))
        deadline = time.monotonic() + seconds
        for child, _, _ in started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
        codes = [child.poll() for child, _, _ in started]
        for child, _, _ in started:
            _kill(child)
        return [
            Ended(code, _tail(stdout), _tail(stderr)) for code, (_, stdout, stderr) in zip(codes, started)
        ]


def run_all(commands: Sequence[Command], seconds: float, at_once: int) -> Iterator[Ended]:
    for start in range(0, len(commands), at_once):
        yield from _together(commands[start : start + at_once], seconds)
