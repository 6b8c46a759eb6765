"""The device's queue: what is on it, how far the host has waited, and which streams are being captured.

A launch is computed at once, so the order between streams is not put to the test. What the host may see is
held back until it has waited.
"""

import os
import sys
import threading
import time
import warnings
from dataclasses import dataclass

import torch

from tests.accelerator.standin.counts import note
from tests.accelerator.standin.memory import shim, unobserved

capturing = {}
"""The recording that each captured stream belongs to."""
sync_debug_mode = 0

_INNER = (os.path.dirname(__file__) + os.sep, os.path.dirname(torch.__file__) + os.sep)
_lock = threading.RLock()
_queued = _finished = _last_launch = 0
_pending = []
_events = {}


@dataclass
class _Event:
    position: int
    seconds: float
    stream: int
    recording: object


def recording():
    return capturing.get(shim.current_stream()) if capturing else None


def enqueue(kind, name):
    global _queued, _last_launch
    note(kind, name)
    with _lock:
        _queued += 1
        if kind == "launches":
            _last_launch = _queued


def when_finished(action, tag=None):
    """Calls `action` once the host knows that all that is queued now has finished."""
    with _lock:
        _pending.append((_queued, action, tag))


def hasten(tag):
    """For later work on the device, which comes after the actions with this tag whatever the host does."""
    _run(lambda position, own: own == tag)


def _run(is_due):
    with _lock, unobserved():
        due = [action for position, action, tag in _pending if is_due(position, tag)]
        _pending[:] = [each for each in _pending if not is_due(each[0], each[2])]
    for action in due:
        with unobserved():
            action()


def _reach(position):
    global _finished
    _finished = max(_finished, position)
    if _pending:
        _run(lambda own, tag: own <= position)


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_INNER):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def refuse_in_capture(cause, stream=None, anywhere=False):
    """With `anywhere`, a capture on another stream forbids it too, as far as that capture's mode says."""
    stream = shim.current_stream() if stream is None else stream
    for captured, each in list(capturing.items()):
        if captured == stream or (anywhere and each.binds_this_thread()):
            each.failure = f"{cause} at {_caller()}"
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing ({each.failure})"
            )


def wait(cause, stream=None):
    refuse_in_capture(cause, stream, anywhere=True)
    if sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if sync_debug_mode == 1:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    note("waits", f"{cause} at {_caller()}")
    _reach(_queued)


class Requests:
    """What the shim's guard passes on, by name."""

    def synchronize_device(*_):
        wait("synchronize")

    def synchronize_stream(stream, _):
        wait("Stream.synchronize", stream)

    def query_stream(stream, _):
        refuse_in_capture("Stream.query", stream, anywhere=True)
        _reach(_queued)
        return True

    def is_capturing(stream, _):
        return stream in capturing

    def record_event(event, stream):
        _events[event] = _Event(_queued, time.perf_counter(), stream, capturing.get(stream))

    def wait_event(event, stream):
        found = _events.get(event)
        if found and found.recording and found.recording.is_open:
            found.recording.order(found.stream, stream)

    def query_event(event, _):
        refuse_in_capture("Event.query", anywhere=True)
        if event:
            _reach(_events[event].position)
        return True

    def synchronize_event(event, _):
        """As in torch, the sync debug mode says nothing about events."""
        refuse_in_capture("Event.synchronize", anywhere=True)
        if event and (position := _events[event].position) > _finished:
            note("late_waits" if _last_launch > position else "waits", f"Event.synchronize at {_caller()}")
            _reach(position)

    def elapsed_time(start, end):
        if _events[end].position > _finished:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (_events[end].seconds - _events[start].seconds) * 1000
