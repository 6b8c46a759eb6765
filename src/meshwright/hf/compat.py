"""What differs between the supported versions of transformers, found by looking rather than by number."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from transformers.generation import utils

CACHE: str = utils.ALL_CACHE_NAMES[0]
"""The cache's usual name in `forward`, `generate` and their outputs: `cache`, or `past_key_values`."""
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
"""Every name that it can have. Mamba's is `cache_params` wherever the usual one is `past_key_values`."""
STREAMS_FIRST = not hasattr(utils, "StopCheck")
"""Whether `generate` gives a token to the streamer before it asks the stopping criteria, or after."""


def cache_argument(forward: Callable[..., Any]) -> str | None:
    """The name under which a model's own `forward` takes its cache, if it takes one."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)
