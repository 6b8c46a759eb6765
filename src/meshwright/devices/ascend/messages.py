"""CANN's own account of a failure, which it keeps for each thread until someone reads it.

The launcher's start-up hook runs this file in the user's interpreter, which may be older than ours and lack
Meshwright. So it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
from types import TracebackType

LIBRARIES = ("libascendcl.so", "libacl_rt.so")
_FILLER = "Unknown error occurred"  # what CANN says when it has nothing to say

_thread = threading.local()


def loaded_library() -> ctypes.CDLL | None:
    """The AscendCL that this process has loaded already, from whichever folder. It loads none."""
    paths = []
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = [line.split(None, 5)[-1].rstrip("\n") for line in maps if "/liba" in line]
    for name in LIBRARIES:
        for path in (*(path for path in paths if os.path.basename(path) == name), name):
            with contextlib.suppress(OSError):
                return ctypes.CDLL(path, mode=os.RTLD_NOLOAD)
    return None


def read_new(library: ctypes.CDLL) -> str | None:
    """What CANN has reported on this thread since the last read.

    Reading is meant to clear the text, but the buffer is not always overwritten. The last answer can then
    come again, alone or beside the new one.
    """
    read = getattr(library, "aclGetRecentErrMsg", None)
    if read is None:
        return None
    read.argtypes, read.restype = (), ctypes.c_char_p
    text = (read() or b"").decode(errors="replace").strip()
    earlier, _thread.text = getattr(_thread, "text", ""), text
    if earlier and text.endswith(earlier):
        text = text[: -len(earlier)]
    elif earlier and text.startswith(earlier + "\n"):
        text = text[len(earlier) :]
    return None if _FILLER in text else text.strip() or None


def pending_note(said: str = "") -> str | None:
    """A note with this thread's unread message, unless `said` quotes it already."""
    library = loaded_library()
    get_device = getattr(library, "aclrtGetDevice", None)
    # On a thread with no device, CANN can only repeat old text.
    if library is None or get_device is None or get_device(ctypes.byref(ctypes.c_int32())):
        return None
    message = read_new(library)
    return f"CANN's pending message:\n{message}" if message and message not in said else None


def attach(error: BaseException) -> None:
    """Only the thread that raised `error` has the message."""
    note = pending_note("\n".join([str(error), *getattr(error, "__notes__", ())]))
    if note:
        error.add_note(note)


def attach_to_uncaught() -> None:
    """From now on, an exception that ends this process carries the pending message."""
    usual = sys.excepthook
    if getattr(usual, "__module__", None) == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception):
                attach(error)
        finally:
            usual(kind, error, trace)

    sys.excepthook = hook
