"""The signals that the launcher acts on."""

import signal
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SHOWING_STACKS = (signal.SIGUSR1, signal.SIGQUIT)


class Interrupted(KeyboardInterrupt):
    """A stopping signal came while no worker was running."""

    def __init__(self, signum: int) -> None:
        self.signum = signum


def interrupting(stop_signals: Collection[int]) -> AbstractContextManager[None]:
    """For while no worker runs: the usual stopping signals, and these, raise `Interrupted`."""

    def interrupt(signum: int) -> None:
        if signum in (*STOPPING, *stop_signals):
            raise Interrupted(signum)

    return handled_by(interrupt, stop_signals)


@contextmanager
def handled_by(handler: Callable[[int], None], also: Collection[int] = ()) -> Iterator[None]:
    """Only the main thread can have handlers. From any other, the reaper still ends the workers with us."""
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for signum in {*STOPPING, *SHOWING_STACKS, *also}:
            if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # under nohup
                previous[signum] = signal.signal(signum, lambda number, _: handler(number))
    try:
        yield
    finally:
        for signum, usual in previous.items():
            signal.signal(signum, signal.SIG_DFL if usual is None else usual)
