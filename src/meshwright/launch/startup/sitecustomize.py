"""What Python runs in each worker before the script: it lets the launcher see inside an unmodified program.

It reports an uncaught exception the moment it happens, prints the stacks on SIGURG, and keeps torch's store
on loopback. It runs in the user's interpreter, which may be older than ours and lack Meshwright.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every worker's start
if TYPE_CHECKING:
    from types import ModuleType, TracebackType
    from typing import Any

_RENDEZVOUS = "torch.distributed.rendezvous"
_LOOPBACKS = ("127.0.0.1", "::1")


def report_pipe() -> int | None:
    """The launcher's pipe, unless something between it and this process has closed or reused the number."""
    try:
        descriptor, inode = map(int, os.environ.get("MESHWRIGHT_REPORT", "").split(":"))
        return descriptor if os.fstat(descriptor).st_ino == inode else None
    except (ValueError, OSError):
        return None


def report(**fields: object) -> bool:
    """Send one line of JSON to the launcher. The result is whether there was one to hear it."""
    import json

    pipe = report_pipe()
    if pipe is None:
        return False
    try:
        with open(pipe, "wb", closefd=False) as stream:
            stream.write(b"\n" + json.dumps(fields).encode() + b"\n")
    except OSError:
        return False
    return True


def pending_note(said: str) -> str:
    """On Ascend, what CANN has to add to a failure of this thread. It starts with a line end, or is empty."""
    if not os.environ.get("MESHWRIGHT_DEVICE", "").startswith("ascend"):
        return ""
    try:
        import runpy

        # The imported module knows what has been read already. Without it, nothing of ours has read.
        module = sys.modules.get("meshwright.devices.ascend.messages")
        path = os.path.join(os.path.dirname(__file__), "..", "..", "devices", "ascend", "messages.py")
        note = (vars(module) if module else runpy.run_path(path))["pending_note"](said)
    except Exception:  # nothing may get in the way of the failure's own report
        return ""
    return f"\n{note}" if note else ""


def _report_exceptions() -> None:
    usual = sys.excepthook
    worker = os.getpid()

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if issubclass(kind, KeyboardInterrupt):
            return  # each rank's traceback of the same Ctrl-C is only noise
        import traceback

        text = "".join(traceback.format_exception(kind, error, trace))
        note = pending_note(text).strip()
        text += note and f"{note}\n"
        # Under a wrapper script, this process's end need not be the worker's.
        fatal = os.getpgrp() == worker
        heard = os.getpid() == worker and report(exception=text, fatal=fatal)
        if not (heard and fatal and os.environ.get("MESHWRIGHT_PASSTHROUGH")):
            usual(kind, error, trace)
            if note:
                print(note, file=sys.stderr)

    sys.excepthook = hook


def _print_stacks_on_request(pipe: int) -> None:
    import faulthandler
    import signal

    faulthandler.enable()
    faulthandler.register(signal.SIGURG, pipe, all_threads=True)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGURG))  # data loaders


def _await_listener(address: str, port: int) -> None:
    """A rank that finds no store yet would sleep for half a second or more before it tried again."""
    import socket
    import time

    for _ in range(500):
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            if probe.connect_ex((address, port)) == 0:
                return
        time.sleep(0.01)


def _watch_store(module: ModuleType) -> None:
    """Wrap the `TCPStore` that `init_process_group` makes, which would listen on every interface."""
    real = module.TCPStore

    def store(*args: Any, **options: Any) -> Any:
        import contextlib
        import socket

        address, port = options.get("host_name"), options.get("port")
        if options.get("is_master") and port and address in _LOOPBACKS:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            # If the port is taken, it is by this process's earlier store, which torch will share.
            with contextlib.suppress(OSError):
                listener = socket.create_server((address, port), family=family, backlog=4096)
                options["master_listen_fd"] = listener.detach()
        if port is None:
            return real(*args, **options)
        report(waiting=f"{address}:{port}", world_size=options.get("world_size"))
        try:
            if not options.get("is_master") and address in _LOOPBACKS:
                _await_listener(address, port)
            return real(*args, **options)
        finally:
            report(waiting=None)

    vars(module)["TCPStore"] = store


class _WhenImported:
    """A finder that has the other finders do the work, and calls `_watch_store` afterwards."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _RENDEZVOUS:
            return None
        import importlib.util

        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        if spec is None or not hasattr(spec.loader, "path"):  # only a file's loader belongs to one module
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            if hasattr(module, "TCPStore"):
                _watch_store(module)

        spec.loader.exec_module = exec_module
        return spec


def _step_aside() -> None:
    """Leave the paths as the user had them, and run the `sitecustomize` that this one has shadowed."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    rest = [entry for entry in os.environ.pop("PYTHONPATH", here).split(os.pathsep) if entry != here]
    if rest:
        os.environ["PYTHONPATH"] = os.pathsep.join(rest)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    try:
        _step_aside()
    finally:
        if (_pipe := report_pipe()) is not None:
            _report_exceptions()
            _print_stacks_on_request(_pipe)
            sys.meta_path.insert(0, _WhenImported())
