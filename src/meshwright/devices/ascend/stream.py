"""An AscendCL stream, and the report thread that runs its callbacks."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from types import TracebackType
from typing import Protocol

from meshwright.devices.ascend import abi, messages
from meshwright.devices.ascend.acl import Acl, AclError, Allocation, EventHandle
from meshwright.devices.stream import Event, Stream, refuse_in_callback
from meshwright.errors import DeviceError

_POLL_MS = 500
_RETRY_SECONDS = 0.05
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2e-5, 2e-3
_PATIENCE = 10
"""How many polls in a row may fail before the stream's callbacks are given up."""

_keys = itertools.count(1)
_queued: dict[int, Callable[[], None]] = {}


def _dispatch(key: int) -> None:
    _queued.pop(key)()


# One for the process's life: the runtime may still hold its address when a stream is long gone.
_TRAMPOLINE = abi.Callback(_dispatch)


class Memory(Protocol):
    """Contiguous bytes: an `Allocation`, or a tensor."""

    @property
    def nbytes(self) -> int: ...

    @property
    def is_cpu(self) -> bool: ...

    def data_ptr(self) -> int: ...


class AscendStream(Stream[Memory]):
    """A stream on the calling thread's current device. Any thread may use it afterwards."""

    def __init__(self, acl: Acl) -> None:
        super().__init__()
        self._acl, self._context = acl, acl.current_context()
        self._subscribed, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="meshwright-reports", daemon=True)
        self._unserved: AclError | None = None
        self._in_flight: dict[int, tuple[Memory, Memory]] = {}
        self._events: list[_AscendEvent] = []
        self._awaited: dict[int, _AscendEvent] = {}
        self._allocations: list[Allocation] = []
        self._handle = acl.create_stream()
        with contextlib.ExitStack() as undo:
            undo.callback(acl.destroy_stream, self._handle)
            self._thread.start()
            undo.callback(self._end_thread)
            acl.subscribe(self._thread, self._handle)
            undo.pop_all()
        self._subscribed.set()

    def allocate(self, nbytes: int, *, on_host: bool) -> Allocation:
        """Device memory or pinned host memory, which lasts until the stream is closed."""
        self._before_use()
        with self._acl.within(self._context):
            allocation = self._acl.allocate_host(nbytes) if on_host else self._acl.allocate(nbytes)
        self._allocations.append(allocation)
        return allocation

    def _serve(self) -> None:
        self._subscribed.wait()  # until then, every poll would fail at once
        failures = 0
        while not self._stop.is_set():
            try:
                with self._acl.within(self._context):
                    self._acl.process_report(_POLL_MS)
                failures = 0
            except AclError as error:
                # The stream stands still at its next callback unless this thread goes on.
                failures += 1
                if failures == _PATIENCE:
                    self._unserved = error
                    return
                self._stop.wait(_RETRY_SECONDS)

    def _end_thread(self) -> None:
        self._stop.set()
        self._subscribed.set()
        self._thread.join()

    def _require_served(self) -> None:
        if self._unserved is not None:
            raise self._unserved

    def _copy(self, destination: Memory, source: Memory) -> None:
        if destination.nbytes != source.nbytes:
            raise DeviceError(f"Cannot copy {source.nbytes} bytes into {destination.nbytes}.")
        if source.nbytes:
            kind = abi.CopyKind(2 * (not source.is_cpu) + (not destination.is_cpu))
            with self._acl.within(self._context):
                self._acl.copy(destination.data_ptr(), source.data_ptr(), source.nbytes, kind, self._handle)
            self._in_flight[next(_keys)] = destination, source

    def _callback(self, function: Callable[[], None]) -> None:
        self._require_served()
        key = next(_keys)
        _queued[key] = function
        try:
            with self._acl.within(self._context):
                self._acl.launch_callback(_TRAMPOLINE, key, self._handle)
        except DeviceError:
            del _queued[key]
            raise

    def _record(self) -> Event:
        with self._acl.within(self._context):
            handle = self._acl.create_event()
            with contextlib.ExitStack() as undo:
                undo.callback(self._acl.destroy_event, handle)
                self._acl.record_event(handle, self._handle)
                undo.pop_all()
        # Only now, or another thread's `synchronize` could give it back before it is in the stream.
        event = _AscendEvent(self, handle)
        self._events.append(event)
        return event

    def _wait(self, event: Event) -> None:
        if isinstance(event, _AscendEvent) and event.stream._context == self._context:
            with event.lock, self._acl.within(self._context):
                if event.handle is not None:
                    self._acl.wait_for_event(self._handle, event.handle)
                    event.awaited_by.append(self)
                    self._awaited[next(_keys)] = event
        elif isinstance(event, _AscendEvent):
            event.block()  # a callback must not wait on the runtime, so the caller does
        else:
            self._callback(event.block)

    def _synchronize(self) -> None:
        copies, events, awaited = list(self._in_flight), list(self._events), list(self._awaited)
        with self._acl.within(self._context):
            # In short waits, so that Ctrl-C is heard and a dead report thread is noticed.
            while not self._acl.synchronize_stream(self._handle, _POLL_MS):
                self._require_served()
            for key in copies:
                self._in_flight.pop(key, None)
            for key in awaited:
                if passed := self._awaited.pop(key, None):
                    passed.awaited_by.remove(self)
            for event in events:
                event.retire()

    def _close(self) -> None:
        acl = self._acl
        with acl.within(self._context):
            try:
                # Raised from a callback, the flag ends the poll that runs it, which saves a timeout.
                self._attempt(self._callback, self._stop.set)
                self._attempt(self._synchronize)
            finally:
                self._end_thread()
                self._attempt(acl.unsubscribe, self._thread, self._handle)
            if self._unserved is not None:
                return  # the stream may never finish, so neither it nor its memory can be given back
            self._attempt(self._destroy_events)
            self._attempt(acl.destroy_stream, self._handle)
            for allocation in self._allocations:
                self._attempt(acl.free, allocation)

    def _attempt(self, function: Callable[..., object], *args: object) -> None:
        try:
            function(*args)
        except DeviceError as error:
            self._fail(error)

    def _destroy_events(self) -> None:
        for event in list(self._events):
            for other in list(event.awaited_by):
                if not other._closed:
                    other._attempt(other._synchronize)
            event.destroy()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, Exception):
            messages.attach(error)  # closing would discard it
        super().__exit__(kind, error, trace)


class _AscendEvent(Event):
    """A device has few events, so each is given back when its stream is next synchronized."""

    def __init__(self, stream: AscendStream, handle: EventHandle) -> None:
        self.stream = stream
        self.handle: EventHandle | None = handle
        self.awaited_by: list[AscendStream] = []
        self.lock = threading.RLock()

    def retire(self) -> None:
        with self.lock:
            if not self.awaited_by:  # another stream may not have come to its wait yet
                self.destroy()

    def destroy(self) -> None:
        with self.lock:
            handle, self.handle = self.handle, None
            if handle is not None:
                self.stream._events.remove(self)
                self.stream._acl.destroy_event(handle)

    def reached(self) -> bool:
        with self.lock:
            if self.handle is None:
                return True
            with self.stream._acl.within(self.stream._context):
                return self.stream._acl.event_is_reached(self.handle)

    def block(self) -> None:
        # The runtime's own wait has no limit, so it would miss Ctrl-C and a dead report thread.
        pause = _FIRST_PAUSE_SECONDS
        while not self.reached():
            self.stream._require_served()
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        with self.lock:  # it returns at once now, with any fault of the work before the event
            if self.handle is not None:
                with self.stream._acl.within(self.stream._context):
                    self.stream._acl.synchronize_event(self.handle)

    def synchronize(self) -> None:
        refuse_in_callback()
        self.stream._require_served()
        self.block()
        self.stream.raise_failure()
