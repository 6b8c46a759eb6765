"""What rank 0 tells the other ranks about a step. They hold no policy, and learn nothing else."""

from __future__ import annotations

from typing import Any

import msgspec


class Media(msgspec.Struct, frozen=True, array_like=True):
    """What a processor has made of a request's images, besides the tokens."""

    tensors: bytes
    """As a safetensors file."""
    others: dict[str, Any]


class Chunk(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive tokens of one sequence."""

    sequence: int
    start: int
    tokens: list[int]
    """`-1 - i` stands for token `i` of those that the previous step has chosen on the device."""
    logits: int
    """Of so many of the last tokens."""
    pages: list[int]
    most_tokens: int = 0
    """For a sequence without pages: how many it may generate."""
    media: Media | None = None


class Step(msgspec.Struct, frozen=True, array_like=True):
    paged: list[Chunk] = []
    unpaged: list[Chunk] = []
    ended: list[int] = []
    """The sequences without pages whose state can go."""
    chosen: int = 0
    """How many tokens the previous step has chosen, if a chunk refers to them."""
    deciding: int = 0
    """Only so many of the largest logits of each row are needed. 0 for all."""
    is_last: bool = False
