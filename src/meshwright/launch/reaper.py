"""Run as a child process: the parent of a node's workers, which sees to it that none outlives the job.

The launcher cannot promise that itself, since it may be killed outright. The reaper notices by the end of
their socket. It is a subreaper, so even a process that has daemonised stays its descendant. If the reaper
is killed in turn, a waiting shell runs `sweep`.

It starts on every launch, so it imports little, and nothing of Meshwright.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import Any

MARK = "MESHWRIGHT_WORKER_GROUP"
KILL_WAIT_SECONDS = 5
_ORPHAN_GRACE_SECONDS = 2
_STOPPING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_PR_SET_CHILD_SUBREAPER = 36


class _Reaper:
    def __init__(self, channel: int) -> None:
        self._channel = channel
        self._unread = b""
        self._watched = [channel]
        self._workers: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
        self._sent: set[int] = set()
        self._kill_at: float | None = None
        self._grace_seconds: float = _ORPHAN_GRACE_SECONDS
        self._handling: list[Any] = []
        """The processes that had a handler for the stopping signal."""
        self._hurried = False

    def run(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        # Handled and not ignored, because the workers would inherit that.
        for signum in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT, *_STOPPING):
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT, and that is inherited too
        while True:
            timeout = None if self._kill_at is None else 0.05
            ready = select.select([*self._watched, woken], [], [], timeout)[0]
            # Reap first, so that a worker that died by itself is not put down as stopped.
            anyone_left = self._reap()
            if self._kill_at is not None:
                if not anyone_left or time.monotonic() > self._kill_at + KILL_WAIT_SECONDS:
                    survivors = (
                        [f"process {process.pid}" for process in _descendants()] if anyone_left else []
                    )
                    self._tell({"survivors": survivors})
                    return
                if self._hurried and not any(map(_is_alive, self._handling)):
                    self._kill_at = min(self._kill_at, time.monotonic())
                if time.monotonic() >= self._kill_at:
                    self._signal(signal.SIGKILL)
            if woken in ready and set(os.read(woken, 4096)) & _STOPPING:
                # Slurm and systemd signal every process of a job, and the workers are still owed their time.
                self._stop(signal.SIGTERM, self._grace_seconds)
            if self._channel in ready:
                self._listen()

    def _listen(self) -> None:
        try:
            data = os.read(self._channel, 1 << 20)
        except ConnectionError:
            data = b""
        if not data:
            self._watched.clear()
            self._stop(signal.SIGTERM, _ORPHAN_GRACE_SECONDS)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for order in map(json.loads, lines):
            if "start" in order:
                self._grace_seconds = order["grace_seconds"]
                for position, worker in enumerate(order["start"]):
                    self._start(position, worker)
            elif "stop" in order:
                self._stop(order["stop"], order["grace_seconds"])
            elif "hurry" in order:
                self._hurried = True
            else:
                _send(signal.SIGURG)  # a process that has not asked for it ignores it

    def _start(self, position: int, worker: dict[str, Any]) -> None:
        stdout, stderr, report = worker["pipes"]
        try:
            child = subprocess.Popen(
                worker["command"],
                env=os.environ | worker["env"],
                stdin=None if worker["stdin"] else subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[report],
                process_group=0,
                # Before exec, so that every thread of the worker inherits it.
                preexec_fn=(lambda: _bind(worker["cpus"])) if worker["cpus"] else None,
            )
            self._workers[child.pid] = position, child
        except (OSError, ValueError) as error:
            os.write(stderr, f"Cannot run {worker['command'][0]}: {error}\n".encode(errors="replace"))
            self._tell({"position": position, "code": 127, "stopped": False})
        for pipe in worker["pipes"]:
            os.close(pipe)

    def _reap(self) -> bool:
        """Report the workers that have ended. The result is whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid in self._workers:
                position, child = self._workers.pop(pid)
                code = child.returncode = os.waitstatus_to_exitcode(status)
                stopped = bool(self._sent) and (code >= 0 or -code in self._sent)
                self._tell({"position": position, "code": code, "stopped": stopped})

    def _stop(self, signum: int, grace_seconds: float) -> None:
        kill_at = time.monotonic() + grace_seconds
        if self._kill_at is None:
            # Before the signal, as a handler may begin by ignoring further ones.
            if self._reap():
                self._handling = [process for process in _descendants() if _handles(process.pid, signum)]
            self._signal(signum)
        self._kill_at = min(kill_at, self._kill_at or kill_at)
        signal.raise_signal(signal.SIGCHLD)  # look again at once

    def _signal(self, signum: int) -> None:
        if self._reap():
            self._sent.add(signum)
            _send(signum, signal.SIGCONT)  # a stopped process would sit on the signal

    def _tell(self, fields: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):
            os.write(self._channel, json.dumps(fields).encode() + b"\n")


def _bind(cpus: list[int]) -> None:
    with contextlib.suppress(OSError):  # some sandboxes forbid it, and the job is right without it
        os.sched_setaffinity(0, cpus)


def _handles(pid: int, signum: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        caught = next((int(line.split()[1], 16) for line in status if line.startswith(b"SigCgt:")), 0)
        return bool(caught >> (signum - 1) & 1)
    return False


def _is_alive(process: Any) -> bool:
    import psutil

    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _descendants() -> list[Any]:
    import psutil

    return psutil.Process().children(recursive=True)


def _send(*signums: int) -> None:
    for process in _descendants():
        for signum in signums:
            with contextlib.suppress(OSError):
                os.kill(process.pid, signum)


def sweep(session: int, mark: str) -> None:
    """Kill what a dead reaper left: whatever is in its session, or has its mark in the environment."""
    import psutil

    deadline = time.monotonic() + KILL_WAIT_SECONDS
    found = True
    while found and time.monotonic() < deadline:
        found = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.status() == psutil.STATUS_ZOMBIE:
                    continue
                if os.getsid(process.pid) == session or process.environ().get(MARK) == mark:
                    process.kill()
                    found = True


if __name__ == "__main__":
    if sys.argv[1] == "sweep":
        sweep(int(sys.argv[2]), sys.argv[3])
    else:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # The launcher's descriptors keep their numbers, which can be too high for select.
        _Reaper(os.dup(int(sys.argv[1]))).run()
        with contextlib.suppress(OSError):
            os.write(int(sys.argv[2]), b"\n")  # the shell need not sweep
        os._exit(0)
