"""The server's socket. It is bound before the model loads, so that a port in use is refused at once."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
from collections.abc import Iterator

from meshwright.errors import LaunchError
from meshwright.launch.network import host_and_port

_BACKLOG = 4096


class Listener:
    def __init__(self, host: str, port: int) -> None:
        self._place = host_and_port(host, port)
        with self._explained():
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
            self.socket = socket.socket(family, kind, protocol)
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.socket.bind(address)

    @property
    def url(self) -> str:
        return f"http://{host_and_port(*self.socket.getsockname()[:2])}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback

    def listen(self) -> None:
        with self._explained():
            self.socket.listen(_BACKLOG)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, UnicodeError) as error:
            is_taken = getattr(error, "errno", None) == errno.EADDRINUSE
            reason = "another program has that port" if is_taken else getattr(error, "strerror", error)
            raise LaunchError(
                f"Cannot listen on {self._place}: {reason}. Give another --port or --host."
            ) from None
