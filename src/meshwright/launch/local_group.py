"""Workers on this machine: start them under a reaper, and turn their pipes into events."""

import contextlib
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from meshwright.devices import host
from meshwright.errors import LaunchError
from meshwright.launch.worker_group import Event, Exited, Finished, Lost, Output, Stream, Worker

_HERE = Path(__file__).parent
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr", "report")
# The shell costs next to nothing while it waits. It is nobody's child and its command line is not like the
# launcher's, so it outlives a kill by name, or of all our children (as Ray does), that takes the reaper.
_SENTINEL = 'exec 3<&0; (read _ <&3 || exec "$SWEEP_PYTHON" -P "$SWEEP_SCRIPT" sweep "$1" "$2") &'
TEARDOWN_SECONDS = 10


class LocalGroup:
    """A `WorkerGroup` of processes on this machine."""

    def __init__(
        self,
        workers: Sequence[Worker],
        grace_seconds: float,
        *,
        share_stdin: bool = False,
        cwd: str | None = None,
    ) -> None:
        self.workers = workers
        self._grace_seconds = grace_seconds
        self._share_stdin = share_stdin
        self._cwd = cwd
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._channel, self._reapers_end = socket.socketpair()
        self._pipes = selectors.DefaultSelector()
        self._oom_kills = host.oom_kills()

    def start(self, emit: Callable[[Event], None]) -> None:
        try:
            self._start_reaper()
        except OSError as error:
            raise LaunchError(
                f"Cannot start {len(self.workers)} workers: {error}. Use fewer, or see ulimit -a."
            ) from None
        threading.Thread(target=self._relay, args=(emit,), daemon=True).start()

    def ask_for_stacks(self) -> None:
        self._order({"stacks": True})

    def stop(self, signum: int, grace_seconds: float) -> None:
        self._order({"stop": signum, "grace_seconds": grace_seconds})

    def hurry(self) -> None:
        self._order({"hurry": True})

    def close(self) -> None:
        """End whatever still runs, and wait a bounded time for that."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)
        for helper in self._helpers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                helper.communicate(timeout=TEARDOWN_SECONDS)
            helper.kill()
        self._reapers_end.close()
        self._channel.close()

    def _start_reaper(self) -> None:
        with contextlib.ExitStack() as handed_over:

            def pipe() -> tuple[int, int]:
                ends = os.pipe()
                handed_over.callback(os.close, ends[1])
                return ends

            orders, inherited = [], []
            for position, worker in enumerate(self.workers):
                pipes = [pipe() for _ in _STREAMS]
                for stream, (ours, _) in zip(_STREAMS, pipes, strict=True):
                    self._pipes.register(ours, selectors.EVENT_READ, (worker.rank, stream))
                theirs = [end for _, end in pipes]
                inherited += theirs
                first = worker.rank is not None and all(
                    other.rank is None for other in self.workers[:position]
                )
                orders.append(
                    {
                        "command": worker.command,
                        "env": worker.env | _startup_env(worker, theirs[-1]),
                        "cpus": worker.cpus,
                        "pipes": theirs,
                        "stdin": self._share_stdin and first,
                    }
                )
            alarm, lifeline = pipe()
            handed_over.callback(os.close, alarm)
            handed_over.enter_context(self._reapers_end)
            channel, mark, reaper = self._reapers_end.fileno(), os.urandom(8).hex(), str(_HERE / "reaper.py")
            self._helpers.append(
                subprocess.Popen(
                    [sys.executable, "-P", reaper, str(channel), str(lifeline)],
                    env=os.environ | {"MESHWRIGHT_WORKER_GROUP": mark},
                    cwd=self._cwd,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[channel, lifeline, *inherited],
                    start_new_session=True,
                )
            )
            self._helpers.append(
                subprocess.Popen(
                    ["/bin/sh", "-c", _SENTINEL, "sh", str(self._helpers[0].pid), mark],
                    env=os.environ | {"SWEEP_PYTHON": sys.executable, "SWEEP_SCRIPT": reaper},
                    stdin=alarm,
                    stdout=subprocess.PIPE,  # its end tells that the sweep is over
                    start_new_session=True,
                )
            )
        self._helpers[1].wait()  # the shell has forked, so no worker starts without a sweeper
        self._pipes.register(os.dup(self._channel.fileno()), selectors.EVENT_READ, (None, "reaper"))
        self._order({"start": orders, "grace_seconds": self._grace_seconds})

    def _order(self, order: dict[str, object]) -> None:
        with contextlib.suppress(OSError):  # the relay reports a reaper that has gone
            self._channel.sendall(json.dumps(order).encode() + b"\n")

    def _read(self, *streams: str) -> list[tuple[int | None, Stream, bytes]]:
        chunks = []
        for key, _ in self._pipes.select(0):
            rank, stream = key.data
            if stream in streams:
                try:
                    data = os.read(key.fd, 1 << 20)  # more than a pipe holds
                except ConnectionError:
                    data = b""
                chunks.append((rank, stream, data))
                if not data:
                    self._pipes.unregister(key.fd)
                    os.close(key.fd)
        return chunks

    def _relay(self, emit: Callable[[Event], None]) -> None:
        running = dict(enumerate(self.workers))
        unread, survivors = b"", None
        reaper_alive = True
        while reaper_alive and survivors is None:
            self._pipes.select()
            # Read in the reverse of the order of emitting: then all that a worker wrote before it
            # reported something, or exited, has been read by the time that this is told.
            messages = self._read("reaper")
            reports = self._read("report")
            for rank, stream, data in self._read("stdout", "stderr") + reports:
                if data:
                    emit(Output(rank, stream, data))
            for _, _, data in messages:
                reaper_alive = bool(data)
                *lines, unread = (unread + data).split(b"\n")
                for item in map(json.loads, lines):
                    if "survivors" in item:
                        survivors = item["survivors"]
                    else:
                        emit(self._exited(running.pop(item["position"]), item["code"], item["stopped"]))
        if survivors is None:
            for worker in running.values():
                emit(Lost(worker.rank, "the process that supervises it was killed"))
        for key in list(self._pipes.get_map().values()):
            os.close(key.fd)
        self._pipes.close()
        emit(Finished([f"{survivor} on {self.workers[0].host}" for survivor in survivors or []]))

    def _exited(self, worker: Worker, code: int, stopped: bool) -> Exited:
        if code == 0:
            return Exited(worker.rank, code, stopped, oom_killed=False, shared_memory=None)
        oom_killed = (host.oom_kills() or 0) > (self._oom_kills or 0)
        return Exited(
            worker.rank, code, stopped=stopped, oom_killed=oom_killed, shared_memory=host.shared_memory()
        )


def _startup_env(worker: Worker, report: int) -> dict[str, str]:
    """Have Python run `startup/sitecustomize.py` before the script."""
    own_path = worker.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_HERE / "startup"), own_path])),
        "MESHWRIGHT_REPORT": f"{report}:{os.fstat(report).st_ino}",
    }
