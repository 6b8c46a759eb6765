"""Number the nodes of a job that have only an endpoint in common, as torchrun's c10d rendezvous does.

The launcher on the endpoint's machine listens there, and becomes node 0. Each of the others sends it one line
of JSON, and gets its place once all have come. torch's own store would do, but the launcher has no torch.
"""

import contextlib
import errno
import json
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from meshwright.errors import LaunchError
from meshwright.launch import network
from meshwright.launch.job import Job

USUAL_PORT = 29400  # torchrun's
_QUIET_SECONDS = 10
_RETRY_SECONDS = 0.2
_LONGEST_MESSAGE = 1 << 20


class Place(NamedTuple):
    node_rank: int
    workers: list[int]
    """How many each node has."""
    address: str
    port: int
    restart: int


class _Request(NamedTuple):
    node_rank: int
    host: str
    rdzv_id: str | None
    nnodes: int
    workers: int
    restart: int


class _Deadline:
    """Says once what is being waited for, and raises when the time is up."""

    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self._seconds = min(job.rdzv_timeout_seconds, job.timeout_seconds or job.rdzv_timeout_seconds)
        self._started, self._say, self._said = time.monotonic(), say, False

    def check(self, state: str) -> None:
        waited = time.monotonic() - self._started
        if waited > self._seconds:
            raise LaunchError(
                f"After {self._seconds:g} s, {state}. Run `meshwright launch` on every node with the same "
                "--nnodes and --rdzv-endpoint, which must name one of them. To wait longer, give "
                "--rdzv-conf join_timeout=SECONDS."
            )
        if waited > _QUIET_SECONDS and not self._said:
            self._said = True
            self._say(f"still waiting: {state}")


def join_nodes(job: Job, workers: int, restart: int, held: ExitStack, say: Callable[[str], None]) -> Place:
    """Wait for all nodes. On node 0, `held` keeps the workers' port."""
    assert job.rdzv_endpoint is not None
    host, port = network.split_endpoint(job.rdzv_endpoint, USUAL_PORT)
    if port == 0:
        raise LaunchError(f"Several nodes need a fixed port in --rdzv-endpoint, not {job.rdzv_endpoint}.")
    own = _Request(job.node_rank, socket.gethostname(), job.rdzv_id, job.nnodes, workers, restart)
    deadline = _Deadline(job, say)
    while True:
        # Again each time: on Kubernetes a name appears only once its pod is up.
        if listener := _listen(host, port, job.rdzv_is_host):
            with listener:
                return _host(job, listener, own, held, deadline)
        try:
            return _join(host, port, own, deadline)
        except (OSError, UnicodeError) as error:
            deadline.check(f"no launcher answers at {network.host_and_port(host, port)} ({error})")
            time.sleep(_RETRY_SECONDS)


def _listen(host: str, port: int, is_host: bool | None) -> socket.socket | None:
    """`None` if the endpoint is another machine's, or another launcher on this one has it."""
    if is_host is False:
        return None
    try:
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        found = []
    own = sorted((address for address in found if not network.is_foreign(address)), key=network.family)
    if not own and not is_host:
        return None
    address = own[0] if own else "::" if ":" in host else "0.0.0.0"
    if network.is_loopback(address) and not network.is_loopback(host):
        address = "0.0.0.0"  # a host's own name often means 127.0.1.1 to itself alone
    try:
        return socket.create_server((address, port), family=network.family(address), backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and not is_host:
            return None
        raise LaunchError(
            f"Cannot listen on {network.host_and_port(host, port)}: {error}. Give another --rdzv-endpoint."
        ) from None


def _host(job: Job, listener: socket.socket, own: _Request, held: ExitStack, deadline: _Deadline) -> Place:
    with ExitStack() as connections:
        guests = _gather(job, listener, own, connections, deadline)
        listener.close()  # before any node can come back for a restart
        order = sorted(guests, key=lambda each: (guests[each].node_rank, guests[each].host))
        reached_at = [connection.getsockname()[0] for connection in order]
        address = network.without_brackets(job.local_addr or "") or min(reached_at, key=network.is_loopback)
        port = network.reserve_port(held, address)
        workers = [own.workers, *(guests[connection].workers for connection in order)]
        restart = max(request.restart for request in (own, *guests.values()))
        for node_rank, connection in enumerate(order, 1):
            # Behind a service's address, only the guest knows how it reaches this node.
            told = address if job.local_addr or network.is_loopback(reached_at[node_rank - 1]) else ""
            _send(connection, {"place": Place(node_rank, workers, told, port, restart)})
        return Place(0, workers, address, port, restart)


def _gather(
    job: Job, listener: socket.socket, own: _Request, connections: ExitStack, deadline: _Deadline
) -> dict[socket.socket, _Request]:
    selector = connections.enter_context(selectors.DefaultSelector())
    selector.register(listener, selectors.EVENT_READ)
    guests: dict[socket.socket, _Request] = {}
    unread: dict[socket.socket, bytes] = {}
    while len(guests) < own.nnodes - 1:
        hosts = ", ".join(request.host for request in (own, *guests.values()))
        deadline.check(f"{len(guests) + 1} of {own.nnodes} nodes have come to {job.rdzv_endpoint} ({hosts})")
        ready = {key.fileobj for key, _ in selector.select(_RETRY_SECONDS)}
        for connection in [connection for connection in unread if connection in ready]:
            try:
                unread[connection] = _read_more(connection, unread[connection])
                if unread[connection].endswith(b"\n") and len(guests) < own.nnodes - 1:
                    guests[connection] = _admit(connection, unread[connection], own)
            except (OSError, ValueError, LookupError, TypeError):
                # A launcher that gave up, or a health check.
                guests.pop(connection, None)
                del unread[connection]
                selector.unregister(connection)
                connection.close()
        if listener in ready:
            with contextlib.suppress(ConnectionError):
                connection = connections.enter_context(listener.accept()[0])
                selector.register(connection, selectors.EVENT_READ)
                unread[connection] = b""
    return guests


def _admit(connection: socket.socket, line: bytes, own: _Request) -> _Request:
    request = _Request(*json.loads(line)["meshwright"])
    if (request.rdzv_id, request.nnodes) != (own.rdzv_id, own.nnodes):
        ours, theirs = (
            f"--rdzv-id {each.rdzv_id or 'none'} --nnodes {each.nnodes}" for each in (own, request)
        )
        _send(connection, {"refusal": f"it has {ours}, and this node has {theirs}"})
        raise ValueError(theirs)
    return request


def _join(host: str, port: int, own: _Request, deadline: _Deadline) -> Place:
    endpoint = network.host_and_port(host, port)
    with socket.create_connection((host, port), timeout=5) as connection:
        address, line = connection.getpeername()[0], b""
        connection.settimeout(_RETRY_SECONDS)
        _send(connection, {"meshwright": own})
        while not line.endswith(b"\n"):
            deadline.check(f"not all {own.nnodes} nodes have come to {endpoint}")
            with contextlib.suppress(TimeoutError):
                line = _read_more(connection, line)
    try:
        answer = json.loads(line)
        if "refusal" in answer:
            raise LaunchError(
                f"Another job meets at {endpoint}: {answer['refusal']}. Give all nodes of a job the same "
                "flags, and each job a port of its own."
            )
        place = Place(*answer["place"])
    except (ValueError, LookupError, TypeError):
        raise LaunchError(
            f"What answers at {endpoint} is not `meshwright launch`. Give --rdzv-endpoint a free port."
        ) from None
    return place._replace(address=place.address or address)


def _read_more(connection: socket.socket, so_far: bytes) -> bytes:
    data = connection.recv(1 << 16)
    if not data or len(so_far) > _LONGEST_MESSAGE:
        raise ConnectionError("the connection ended without an answer")
    return so_far + data


def _send(connection: socket.socket, message: dict[str, object]) -> None:
    with contextlib.suppress(OSError):  # the other side's end shows when it is next read or waited for
        connection.sendall(json.dumps(message).encode() + b"\n")
