"""What `serve`, `chat` and `generate --input` ask of their workers. Importing this does not import torch."""

from __future__ import annotations

import signal
from typing import Any

import msgspec

from meshwright.hf.request import ModelRequest

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
USUAL_QUEUE = 2048
KEY_VARIABLE = "MESHWRIGHT_API_KEY"
FAILURE_SIGNAL = signal.SIGUSR2
"""Tells a server's ranks that one has failed. After SIGTERM they would try to finish the open requests."""


class Server(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    host: str
    port: int
    api_key: str | None
    names: list[str]
    """Under which clients may ask for the model. The first is listed."""


class Terminal(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    system: str | None
    defaults: dict[str, Any]
    """As fields of a request."""
    is_shown: bool
    """Whether the command's stdout is a terminal."""


class Batch(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    path: str
    name: str
    """As the user gave it."""
    system: str | None
    raw: bool
    defaults: dict[str, Any]


def greedy_unless_asked(fields: dict[str, Any]) -> dict[str, Any]:
    """The commands sample only if `sample` or a setting for it is given, unlike the server."""
    samples = fields.get("sample") or any(fields.get(name) is not None for name in _SAMPLING)
    return {name: each for name, each in fields.items() if name != "sample"} | (
        {} if samples else {"temperature": 0}
    )


class Settings(ModelRequest, frozen=True, kw_only=True):
    front: Server | Terminal | Batch | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory: int | None = None
    max_queue: int = USUAL_QUEUE
