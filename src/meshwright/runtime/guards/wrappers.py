"""Refuses other libraries' wrappers and trainers, which would take a rank's shards for a whole model."""

from __future__ import annotations

import sys
from typing import Any

from meshwright.errors import ShardingError


class RefusedTo:
    """An attribute that is absent, and is an error when a certain module asks for it."""

    def __init__(self, asker: str, title: str) -> None:
        self._asker, self._title = asker, title

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        if sys._getframe(1).f_globals.get("__name__") != self._asker:
            raise AttributeError
        raise ShardingError(
            f"{self._title} would take this rank's shards for a whole model. Write the loop with "
            "meshwright.forward_backward, meshwright.clip_grad_norm_ and meshwright.save; to split the "
            "batch, use strategy='data'."
        )
