"""Tells the user's streamers, stopping criteria and logits processors from those whose work is known."""

from __future__ import annotations

from collections.abc import Iterable


def has_users_own(callbacks: Iterable[object]) -> bool:
    return any(
        each is not None and not type(each).__module__.startswith(("transformers.", "meshwright."))
        for each in callbacks
    )
