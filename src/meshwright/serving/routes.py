"""The server's routes, and the key that guards them."""

from __future__ import annotations

import functools
import hashlib
import hmac
import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from meshwright.serving import protocol
from meshwright.serving.endpoint import Exchanges, error_response, json_response
from meshwright.serving.errors import RequestError, quoted
from meshwright.serving.metrics import Metrics
from meshwright.serving.replies import ChatReply, CompletionReply, EmbeddingReply, Json, Reply
from meshwright.serving.service import Service
from meshwright.serving.settings import Server

_HEALTH = "/health"
_OTHER_METHOD = " Use POST for a request with a body, and GET for one without."
_ROUTES = " Use /v1/chat/completions, /v1/completions, /v1/embeddings or /v1/models."


def application(service: Service, settings: Server) -> Starlette:
    api, exchanges = _Api(service, settings.names), Exchanges(service.engine)
    posts: dict[str, Callable[[Any], Reply | Json]] = {
        "/v1/chat/completions": api.chat,
        "/v1/completions": api.complete,
        "/v1/embeddings": api.embed,
        "/tokenize": api.tokenize,
        "/detokenize": api.detokenize,
    }
    gets = {
        _HEALTH: api.health,
        "/metrics": api.metrics,
        "/tokenizer_info": api.tokenizer_info,
        "/v1/models": api.models,
        "/v1/models/{name:path}": api.model,
    }
    routes = [Route(path, each, methods=["GET"]) for path, each in gets.items()]
    routes += [
        Route(path, _Post(functools.partial(exchanges.run, each)), methods=["POST"])
        for path, each in posts.items()
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_RequireKey, settings.api_key)] if settings.api_key else [],
        exception_handlers={404: _no_route, 405: _no_route, RequestError: _refused},
    )


class _Post:
    """Starlette takes a function for one that returns a response, and an object for an ASGI application."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class _RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests are equally long, so not even the key's length shows in the time.
        is_right = hmac.compare_digest(hashlib.sha256(key.strip().encode("latin-1")).digest(), self._digest)
        if (is_right and scheme.lower() == "bearer") or scope["path"] == _HEALTH:
            await self._app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
        response = error_response(RequestError(message, code="invalid_api_key", status=401))
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)


async def _no_route(request: Request, error: Any) -> Response:
    message = f"There is no route {request.method} {quoted(request.scope['path'])}."
    message += _OTHER_METHOD if error.status_code == 405 else _ROUTES
    return error_response(RequestError(message, code="unknown_url", status=error.status_code))


async def _refused(_: Request, error: Any) -> Response:
    return error_response(error)


class _Api:
    def __init__(self, service: Service, names: list[str]) -> None:
        self._service, self._names, self._tokens = service, names, service.tokens
        self._metrics = Metrics(service.engine)
        self._card = {
            "id": names[0],
            "object": "model",
            "created": int(time.time()),
            "owned_by": "meshwright",
        }
        self._card["max_model_len"] = service.loaded.context

    async def health(self, _: Request) -> Response:
        failure = self._service.engine.failure
        return error_response(failure) if failure else json_response({"status": "ok"})

    async def metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._require_served(request.path_params["name"])
        return json_response(self._card)

    async def tokenizer_info(self, _: Request) -> Response:
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return json_response({name: getattr(self._tokens.tokenizer, name, None) for name in names})

    def chat(self, fields: Any) -> Reply:
        body = self._parsed(fields, protocol.ChatBody)
        return ChatReply(self._service.chat(body), self._names[0], body, self._tokens)

    def complete(self, fields: Any) -> Reply:
        body = self._parsed(fields, protocol.CompletionBody)
        return CompletionReply(self._service.complete(body), self._names[0], body, self._tokens)

    def embed(self, fields: Any) -> Reply:
        body = self._parsed(fields, protocol.EmbeddingBody)
        return EmbeddingReply(self._service.embed(body), self._names[0], body)

    def tokenize(self, fields: Any) -> Json:
        body = self._parsed(fields, protocol.TokenizeBody)
        tokens = self._tokens.of(body.prompt, "prompt", body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._service.loaded.context}

    def detokenize(self, fields: Any) -> Json:
        body = self._parsed(fields, protocol.DetokenizeBody)
        if len(body.tokens) > self._service.loaded.context:
            raise RequestError(
                f"There are more than {self._service.loaded.context} tokens. Send fewer.", "tokens"
            )
        return {"prompt": self._tokens.text(self._tokens.checked(body.tokens, "tokens"))}

    def _parsed(self, fields: Any, kind: type[protocol.B]) -> protocol.B:
        body = protocol.parse(fields, kind)
        self._require_served(body.model)
        return body

    def _require_served(self, name: str | None) -> None:
        if name and name not in self._names:
            message = f"The model {quoted(name)} is not served here. Ask for {self._names[0]!r}."
            raise RequestError(message, "model", "model_not_found", 404)
