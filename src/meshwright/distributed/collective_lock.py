"""Lets one thread at a time make collectives, which pair up only by their order."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

from meshwright import torch_compat
from meshwright.errors import ShardingError

_PATIENCE = 10.0


def is_in_backward() -> bool:
    return bool(torch_compat.backward_task() != -1)


class CollectiveLock:
    """A lock that its thread can take again. So can a backward pass, in whichever thread autograd runs it."""

    def __init__(self) -> None:
        self.has_threads = False
        """Whether it has been taken by more than one thread."""
        self.is_shared_somewhere = False
        """The same of any rank, as of the latest call."""
        self.is_in_pieces = False
        """Whether its owner is inside a module that runs as written."""
        self._lock, self._first = threading.Lock(), threading.get_ident()
        self._owner: int | None = None
        self._task: int | None = None
        self._taken = threading.local()

    @property
    def depth(self) -> int:
        """How often this thread has entered."""
        return len(vars(self._taken).get("stack", ()))

    def __enter__(self) -> None:
        thread = threading.get_ident()
        takes = self._owner != thread and not is_in_backward()
        if takes:
            while not self._lock.acquire(timeout=_PATIENCE):
                self._refuse_deadlock()
            self._owner = thread
            self.has_threads |= thread != self._first
        vars(self._taken).setdefault("stack", []).append(takes)

    def __exit__(self, *_: object) -> None:
        if self._taken.stack.pop():
            self._release()

    @contextlib.contextmanager
    def in_pieces(self) -> Iterator[None]:
        before, self.is_in_pieces = self.is_in_pieces, True
        try:
            yield
        finally:
            self.is_in_pieces = before

    def take_for_backward(self, then: Callable[[], object]) -> None:
        """From inside a backward pass, until that ends or fails. `then` is called once it has the turn."""
        task, thread = torch_compat.backward_task(), threading.get_ident()
        is_autograds = isinstance(threading.current_thread(), threading._DummyThread)
        # A thread of autograd's cannot tell whether the owner is the one that it works for.
        if self._task == task or self._owner == thread or (is_autograds and self._owner is not None):
            return
        self._lock.acquire()
        self._owner, self._task = thread, task

        def at_end() -> None:
            release()

        release = weakref.finalize(at_end, self._release)
        torch_compat.after_backward(at_end)
        then()

    def _refuse_deadlock(self) -> None:
        frame = sys._current_frames().get(self._owner or 0)
        if self.is_in_pieces and frame and frame.f_code.co_filename == threading.__file__:
            raise ShardingError(
                "forward waits for another thread, which calls a part of the split model. Make those calls "
                "in the thread that called the model."
            )

    def _release(self) -> None:
        self._owner = self._task = None
        self._lock.release()
