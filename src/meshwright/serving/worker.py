"""One rank of `serve`, `chat` or `generate --input`. Rank 0 runs the engine, and its front on a thread."""

from __future__ import annotations

import functools
import gc
import os
import signal
import threading
from collections.abc import Callable

from meshwright.distributed.init import current_job
from meshwright.serving.engine import Engine
from meshwright.serving.listener import Listener
from meshwright.serving.loading import load_for_serving
from meshwright.serving.runner import follow
from meshwright.serving.service import Service
from meshwright.serving.settings import FAILURE_SIGNAL, Batch, Server, Settings, Terminal
from meshwright.support.progress import Progress

_FAREWELL_SECONDS = 2
"""For the errors to reach the clients, once a rank has failed."""
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def work(settings: Settings, listener: Listener | None) -> None:
    world = current_job()
    loaded = load_for_serving(world, settings)
    gc.collect()
    gc.freeze()  # or a collection would hold up a step while it looks through the programs
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if world.rank:
        is_asked = threading.Event()
        if isinstance(settings.front, Server):
            _on_stopping_signals(is_asked.set)
        follow(world, loaded.runner, is_asked.is_set)
        return
    engine = Engine(loaded, settings.max_queue)
    service = Service(loaded, engine)
    if isinstance(settings.front, Server):
        from meshwright.serving.server import HttpServer

        assert listener
        server = HttpServer(service, settings.front, listener)
        engine.on_stop_wanted = server.stop
        _on_stopping_signals(server.stop)
        _lead(engine, server.run, server.stop)
    elif isinstance(settings.front, Batch):
        from meshwright.serving.batch import run_batch

        _lead(engine, functools.partial(run_batch, service, settings.front, Progress(not settings.quiet)))
    elif isinstance(settings.front, Terminal):
        from meshwright.serving.terminal import run_chat

        _lead(engine, functools.partial(run_chat, service, settings.front))


def _lead(engine: Engine, front: Callable[[], None], stop: Callable[[], None] | None = None) -> None:
    """The engine keeps the main thread, whose device and modes the model was loaded with."""
    errors: list[BaseException] = []

    def run_front() -> None:
        try:
            front()
        except BaseException as error:
            errors.append(error)
        engine.close()

    def give_up() -> None:
        if stop:
            engine.fail()
            stop()
            thread.join(_FAREWELL_SECONDS)

    thread = threading.Thread(target=run_front, daemon=True)
    thread.start()
    if stop:
        _on_failure_signal(give_up)
    try:
        engine.run()
    except BaseException:
        give_up()
        raise
    for error in errors:
        raise error


def _on_stopping_signals(stop: Callable[[], None]) -> None:
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda *_: stop())


def _on_failure_signal(give_up: Callable[[], None]) -> None:
    """The main thread runs no handler if it waits for good in a collective with the failed rank."""
    arrived, written = os.pipe()
    os.set_blocking(written, False)
    signal.set_wakeup_fd(written, warn_on_full_buffer=False)
    signal.signal(FAILURE_SIGNAL, lambda *_: None)

    def watch() -> None:
        while FAILURE_SIGNAL not in os.read(arrived, 64):
            pass
        give_up()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
