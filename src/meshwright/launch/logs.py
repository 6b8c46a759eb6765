"""A complete file for each rank. It holds what the rank wrote and nothing else: never its environment."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from meshwright.errors import LaunchError
from meshwright.launch.worker_group import Stream, Worker

_LONGEST_WAIT_BYTES = 1 << 16


class Logs:
    """Without a folder of the user's, a temporary one that is kept only if `keep` is called."""

    def __init__(self, folder: Path | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._keep = folder is not None
        self._failed = False
        self._unfinished: dict[tuple[Path, Stream], bytes] = {}
        try:
            self.folder = Path(folder or tempfile.mkdtemp(prefix="meshwright-logs-"))
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LaunchError(f"Cannot make the log folder: {error}. Give another --log-dir.") from None

    def begin(self, worker: Worker) -> None:
        """An earlier run's log, or an earlier attempt's, is added to and never replaced."""
        try:
            with self._path(worker).open("ab") as file:
                if file.tell():
                    file.write(b"\n--- started again ---\n")
        except OSError as error:
            raise LaunchError(f"Cannot write a log: {error}. Give another --log-dir.") from None

    def write(self, worker: Worker, stream: Stream, data: bytes) -> None:
        """Both streams share the file, so each waits for the end of its line."""
        key = self._path(worker), stream
        data = self._unfinished.pop(key, b"") + data
        end = len(data) if len(data) > _LONGEST_WAIT_BYTES else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished[key] = data[end:]
        self._append(key[0], data[:end])

    def flush(self, worker: Worker) -> None:
        path = self._path(worker)
        ends = [self._unfinished.pop(key) for key in list(self._unfinished) if key[0] == path]
        self._append(path, b"\n".join(filter(None, ends)))

    def keep(self) -> Path:
        self._keep = True
        return self.folder

    def close(self) -> None:
        if not self._keep:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _path(self, worker: Worker) -> Path:
        return self.folder / f"{worker.name.replace(' ', '-')}.log"

    def _append(self, path: Path, data: bytes) -> None:
        if not data:
            return
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError as error:  # a full disk is no reason to lose a job that may have run for days
            if not self._failed:
                self._failed = True
                self._say(f"{path} is incomplete: {os.strerror(error.errno or 0)}. The job goes on.")
