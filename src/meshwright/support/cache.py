"""Files that can always be made again: written atomically, checked when read, shared by concurrent jobs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

_LOCK_SECONDS = 120
"""After this long, a job stops waiting for another to fill an entry and does the work itself."""


def folder() -> Path:
    return Path(os.environ.get("MESHWRIGHT_CACHE") or platformdirs.user_cache_dir("meshwright")).expanduser()


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Readers see the old file or the new one, whatever happens in between."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a device or a pipe is written to, never replaced
        target.write_bytes(data)
        return
    partial = target.with_name(f".{target.name[:64]}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@dataclass(frozen=True)
class Entry:
    path: Path

    def read(self) -> bytes | None:
        """None if the entry is absent or damaged."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        return stored[32:] if self._checksum(stored[32:]) == stored[:32] else None

    def write(self, data: bytes) -> None:
        """A cache that cannot be written only costs time, so that is a warning."""
        try:
            write_atomically(self.path, self._checksum(data) + data)
        except OSError as error:
            message = f"Cannot write to the cache in {folder()} ({error.strerror}). Set MESHWRIGHT_CACHE."
            warnings.warn(message, stacklevel=1)

    def _checksum(self, data: bytes) -> bytes:
        return hashlib.sha256(self.path.name.encode() + data).digest()


@contextlib.contextmanager
def entry(section: str, key: str) -> Iterator[Entry]:
    """The entry for `key`, locked so that of several jobs only one fills it."""
    path = folder() / section / hashlib.sha256(key.encode()).hexdigest()[:40]
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), timeout=_LOCK_SECONDS))
        yield Entry(path)
