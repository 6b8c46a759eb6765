"""Work that a device does in order while the caller goes on: copies, events and host callbacks."""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Generic, Self, TypeVar

from meshwright.errors import DeviceError

M = TypeVar("M", contravariant=True)

_thread = threading.local()


def refuse_in_callback() -> None:
    if getattr(_thread, "in_callback", False):
        raise DeviceError(
            "A callback cannot queue work, allocate or wait, because its stream is waiting for it. "
            "Have it signal another thread."
        )


class Event(ABC):
    """A point in a stream."""

    @abstractmethod
    def reached(self) -> bool:
        """Whether all that was queued before it is done. It does not wait."""

    @abstractmethod
    def block(self) -> None:
        """Waits for it, and leaves any failure of a callback with its stream."""

    @abstractmethod
    def synchronize(self) -> None:
        """Waits for it, then raises what has failed on its stream."""


class Stream(ABC, Generic[M]):
    """Each piece of work starts when the one before it has ended, callbacks included.

    An exception in a callback does not stop the work behind it. It is raised once, by the next call to the
    stream, and at the latest by `close`.
    """

    def __init__(self) -> None:
        self._closed = False
        self._failure: BaseException | None = None
        self._failure_lock = threading.Lock()

    def copy(self, destination: M, source: M) -> None:
        """Both are kept alive until the copy is done, and must be left alone until then."""
        self._before_use()
        self._copy(destination, source)

    def callback(self, function: Callable[[], object]) -> None:
        """Calls `function` on the stream's own thread. It must not use any stream or the device."""
        self._before_use()
        self._callback(lambda: self._call_back(function))

    def record(self) -> Event:
        self._before_use()
        return self._record()

    def wait(self, event: Event) -> None:
        """Holds back what is queued from now on until `event`, which may be any stream's."""
        self._before_use()
        self._wait(event)

    def synchronize(self) -> None:
        """Waits for all that was queued. When it raises a callback's exception, that work is over too."""
        self._require_usable()
        self._synchronize()
        self.raise_failure()

    def close(self) -> None:
        """Finishes the queued work, ends the stream's thread, and frees what it allocated."""
        refuse_in_callback()
        if not self._closed:
            self._closed = True
            self._close()
        self.raise_failure()

    def raise_failure(self) -> None:
        with self._failure_lock:
            failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # What ended the block is the cause, and whatever closing meets is likely its consequence.
        with contextlib.suppress(Exception) if error else contextlib.nullcontext():
            self.close()

    def _require_usable(self) -> None:
        refuse_in_callback()
        if self._closed:
            raise DeviceError("This stream is closed. Open another.")

    def _before_use(self) -> None:
        self._require_usable()
        self.raise_failure()

    def _fail(self, error: BaseException) -> None:
        with self._failure_lock:
            if self._failure is None:
                self._failure = error

    def _call_back(self, function: Callable[[], object]) -> None:
        _thread.in_callback = True
        try:
            function()
        except BaseException as error:
            self._fail(error)
        finally:
            _thread.in_callback = False

    @abstractmethod
    def _copy(self, destination: M, source: M) -> None: ...

    @abstractmethod
    def _callback(self, function: Callable[[], None]) -> None: ...

    @abstractmethod
    def _record(self) -> Event: ...

    @abstractmethod
    def _wait(self, event: Event) -> None: ...

    @abstractmethod
    def _synchronize(self) -> None: ...

    @abstractmethod
    def _close(self) -> None: ...
