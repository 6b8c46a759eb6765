"""The life of one POST request: its body within the limits, its tasks in the engine, and its response."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from meshwright.serving.engine import Engine
from meshwright.serving.errors import RequestError, for_client
from meshwright.serving.protocol import MOST_BODY_BYTES, decode
from meshwright.serving.replies import Json, Reply, TextReply

_BODY_SECONDS = 60
_MOST_HELD_BYTES = 16 * MOST_BODY_BYTES
"""Of the bodies of all open requests."""
_THREADS = 4


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error.as_json(), error.status)


class Exchanges:
    """What the endpoints of one server share."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._held_bytes = engine, 0
        self._threads = ThreadPoolExecutor(_THREADS)
        """Tokenizing, images, schemas and long responses stay off the event loop."""
        self._news: deque[asyncio.Event] = deque()
        self._is_waking = False

    async def run(
        self, prepare: Callable[[Any], Reply | Json], scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`prepare` gets the decoded body."""
        with contextlib.ExitStack() as held:
            try:
                body = await self._body(Request(scope, receive), held)
                reply = await self._in_thread(lambda: prepare(decode(body)))
                if isinstance(reply, Reply):
                    await _until_disconnect(self._respond(reply, scope, receive, send), receive)
                else:
                    await json_response(reply)(scope, receive, send)
            except ClientDisconnect:
                pass
            except Exception as error:
                await error_response(for_client(error))(scope, receive, send)

    async def _body(self, request: Request, held: contextlib.ExitStack) -> bytearray:
        too_large = RequestError(f"The body has more than {MOST_BODY_BYTES:,} bytes. Send less.", status=413)
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body = bytearray()
        held.callback(lambda: self._hold(-len(body)))
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for data in request.stream():
                    body += data
                    self._hold(len(data))
                    if len(body) > MOST_BODY_BYTES:
                        raise too_large
                    if (
                        self._held_bytes > _MOST_HELD_BYTES
                        and len(body) > _MOST_HELD_BYTES // self._engine.capacity
                    ):
                        raise RequestError("Too many large requests are open. Try again later.", status=429)
        except TimeoutError:
            raise RequestError(
                f"The body did not arrive within {_BODY_SECONDS} seconds.", status=408
            ) from None
        return body

    def _hold(self, size: int) -> None:
        self._held_bytes += size

    async def _respond(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        news, loop = asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            self._news.append(news)
            if not self._is_waking:  # once for all the requests of a step
                self._is_waking = True
                with contextlib.suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(self._wake)

        for task in reply.tasks:
            task.notify = notify
        self._engine.submit(reply.tasks)
        try:
            if isinstance(reply, TextReply) and reply.streams:
                headers = {"cache-control": "no-cache"}
                response = StreamingResponse(_events(reply, news), 200, headers, "text/event-stream")
                await response.stream_response(send)
            else:
                while not await _is_complete(reply, news):
                    pass
                await (await self._in_thread(lambda: json_response(reply.whole())))(scope, receive, send)
        finally:
            self._engine.cancel(reply.tasks)

    def _wake(self) -> None:
        self._is_waking = False
        while self._news:
            self._news.popleft().set()

    async def _in_thread(self, work: Callable[[], Any]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


async def _is_complete(reply: Reply, news: asyncio.Event) -> bool:
    await news.wait()
    news.clear()
    is_complete = all(each.is_done for each in reply.tasks)
    for error in filter(None, (each.error for each in reply.tasks)):
        raise RequestError(str(error), error.param, error.code, error.status)
    return is_complete


async def _events(reply: TextReply, news: asyncio.Event) -> AsyncIterator[bytes]:
    try:
        while not await _is_complete(reply, news):
            yield _framed(reply.new_chunks())
        yield _framed([*reply.new_chunks(), *reply.last_chunks()]) + b"data: [DONE]\n\n"
    except Exception as error:
        yield _framed([for_client(error).as_json()])


def _framed(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(each) for each in chunks)


async def _until_disconnect(work: Any, receive: Receive) -> None:
    """The body has been read, so the client's leaving is all that can still be received."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()
