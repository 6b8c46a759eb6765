"""Runs trials in a forked worker, which is replaced when a trial kills it or takes too long.

One worker serves many trials, because a capture reuses the shapes that earlier ones have worked out.
"""

import gc
import multiprocessing
import signal

from tests.sweep.catalogue import row_of
from tests.sweep.rows import Row

_TRIALS_A_WORKER = 150
_WAIT_FACTOR = 10
"""A trial that hangs uses no processor time, so it is also ended after this many times its limit."""


def run(keys, seconds):
    """Yields a row for each key. `seconds` is the limit on each one's processor time."""
    pending, context = list(keys), multiprocessing.get_context("fork")
    gc.freeze()
    while pending:
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(
            target=_work, args=(pending[:_TRIALS_A_WORKER], seconds, writer), daemon=True
        )
        worker.start()
        writer.close()
        is_built = False
        for message in _messages(reader):
            is_built = message is None
            if message:
                del pending[0]
                yield message
        worker.join()
        if worker.exitcode:
            yield _lost(pending.pop(0), is_built, worker.exitcode, seconds)


def _work(keys, seconds, writer):
    def start():
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.alarm(_WAIT_FACTOR * seconds)

    def built():
        writer.send(None)
        start()

    gc.disable()  # left to itself, it takes a tenth of the time
    for key in keys:
        start()
        writer.send(row_of(key, built))
        gc.collect()
        gc.freeze()


def _messages(reader):
    while True:
        try:
            yield reader.recv()
        except EOFError:
            return


def _lost(key, is_built, exit_code, seconds):
    is_slow = -exit_code in (signal.SIGPROF, signal.SIGALRM)
    detail = f"it took over {seconds} s" if is_slow else f"its process ended with code {exit_code}"
    verdict = "not built" if not is_built else "too slow" if is_slow else "crashed"
    return Row(*key.split("/"), verdict, detail)
