"""Keeps Gloo's report of its connections out of a program's standard output."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator

_REPORT = re.compile(rb"\[Gloo\] Rank \d+ is connected to [^\n]*\n")


@contextlib.contextmanager
def without_gloo_report() -> Iterator[None]:
    """Around making a process group. In torch 2.10, Gloo prints from C++ and has no switch."""
    with contextlib.ExitStack() as stack:
        try:
            saved = stack.enter_context(open(os.dup(1), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
        except OSError:  # there is no standard output, or no folder for temporary files
            held = None
        if held is None:
            yield
            return
        os.dup2(held.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(saved.fileno(), 1)
            held.seek(0)
            saved.write(_REPORT.sub(b"", held.read()))  # what other threads printed meanwhile
