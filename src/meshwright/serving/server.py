"""Runs the routes under uvicorn, on a thread beside the engine's."""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import socket

import uvicorn

from meshwright.serving.listener import Listener
from meshwright.serving.routes import application
from meshwright.serving.service import Service
from meshwright.serving.settings import Server

_log = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep a connection, so that none is closed just as it is used again."""


class HttpServer:
    def __init__(self, service: Service, settings: Server, listener: Listener) -> None:
        self._service, self._settings, self._listener = service, settings, listener
        config = uvicorn.Config(
            application(service, settings),
            access_log=False,  # a client may put anything in a URL
            log_config=None,
            log_level="error",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)

    def run(self) -> None:
        """Until `stop` has been called, and the open requests have been answered."""
        with contextlib.suppress(ValueError, OSError):  # each connection is a file
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._listener.listen()
        if defaults := ", ".join(f"{name}={value}" for name, value in self._service.defaults.items()):
            _log.info("Unless a request says otherwise, the model's own settings apply: %s.", defaults)
        where = (
            f" on {socket.gethostname()}"
            if os.environ.get("WORLD_SIZE") != os.environ.get("LOCAL_WORLD_SIZE")
            else ""
        )
        _log.info("Serving %s at %s/v1%s", self._settings.names[0], self._listener.url, where)
        self._server.run([self._listener.socket])

    def stop(self) -> None:
        self._server.should_exit = True
