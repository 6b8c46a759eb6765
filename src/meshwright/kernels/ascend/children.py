"""Child processes with a time limit. None outlives its limit or an interrupt, nor does what it started."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

_TAIL_BYTES = 4096


class Children:
    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()
        self._lock = threading.Lock()
        self._is_stopped = False

    def run(self, command: Sequence[str], folder: Path, log: Path, seconds: float, stdin: bytes = b"") -> str:
        """What went wrong, or "". The child works in `folder`, and all that it prints goes to `log`."""
        # Files, unlike pipes, block neither side and are not held open by a grandchild.
        with tempfile.TemporaryFile() as source, log.open("wb") as sink:
            source.write(stdin)
            source.seek(0)
            with self._lock:
                if self._is_stopped:
                    return "it was interrupted"
                try:
                    child = subprocess.Popen(
                        command, stdin=source, stdout=sink, stderr=sink, cwd=folder, start_new_session=True
                    )
                except OSError as error:
                    return f"it cannot be started ({error.strerror})"
                self._running.add(child)
        try:
            code = child.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"it took over {seconds:g} s; raise --timeout"
        finally:
            with self._lock:
                _end(child)
                self._running.remove(child)
            child.wait()
        if code < 0:
            return f"it crashed ({signal.strsignal(-code) or f'signal {-code}'})"
        return f"it exited with {code}: {_last_line(log)}" if code else ""

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            for child in self._running:
                _end(child)


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def _last_line(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return lines[-1].strip()[:300] if lines else "it printed nothing"
