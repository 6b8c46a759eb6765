"""Commands with a time limit. None outlives its limit or an interrupt, nor does what it started."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    """Besides what it inherits."""
    folder: Path | None = None
    stdin: bytes = b""
    log: Path | None = None
    """A file for all that it prints, which then counts as stdout."""


@dataclass(frozen=True)
class Ended:
    code: int | None
    """`None` if its time ran out."""
    stdout: str
    """The end of it, as for `stderr`."""
    stderr: str


class ChildProcesses:
    """Any thread may `run` one. `stop` ends those of all threads."""

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._is_stopped = False

    def run(self, command: Command, seconds: float) -> Ended:
        """Raises `OSError` if the command is not started."""
        with contextlib.ExitStack() as stack:
            # Files, unlike pipes, block neither side and are not held open by a grandchild.
            stdin, stdout, stderr = (
                stack.enter_context(path.open("w+b") if path else tempfile.TemporaryFile())  # noqa: SIM115
                for path in (None, command.log, None)
            )
            stdin.write(command.stdin)
            stdin.seek(0)
            with self._lock:
                if self._is_stopped:
                    raise InterruptedError(None, "the work was interrupted")
                child = subprocess.Popen(
                    command.words,
                    env={**os.environ, **command.env},
                    cwd=command.folder,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stdout if command.log else stderr,
                    start_new_session=True,
                )
                self._running.add(child)
            try:
                code = _wait(child, seconds)
            finally:
                with self._lock:
                    _kill(child)
                    self._running.remove(child)
                _wait(child, 1)  # a process that is stuck inside a driver ignores even SIGKILL
            return Ended(code, _tail(stdout), _tail(stderr))

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for child in self._running:
                _kill(child)


def side_by_side(work: Callable[[ChildProcesses, T], R], items: Iterable[T], at_once: int) -> list[R]:
    """What `work` gives for each item, on threads whose children all end if this is interrupted."""
    children, pool = ChildProcesses(), ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(lambda item: work(children, item), items))
    finally:
        children.stop()
        pool.shutdown(cancel_futures=True)


def _wait(child: subprocess.Popen[bytes], seconds: float) -> int | None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
    return child.returncode


def _kill(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, os.fstat(file.fileno()).st_size - _TAIL_BYTES))
    return file.read(_TAIL_BYTES).decode(errors="replace")
