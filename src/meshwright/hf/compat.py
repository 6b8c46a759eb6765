"""What differs between the supported versions of transformers, found by looking rather than by number."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from transformers import GenerationConfig
from transformers.generation import utils

from meshwright.capture.recorder import current_recorder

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


def mask_without_padding(forward: Callable[..., Any], ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """What `generate` passes for a prompt without padding: a mask of ones, or in later versions none."""
    is_dropped = "_mask_length" in inspect.get_annotations(GenerationConfig)
    if is_dropped or "attention_mask" not in inspect.signature(forward).parameters:
        return {}
    return {"attention_mask": torch.ones_like(ids)}


@contextlib.contextmanager
def undoing_longrope_assignments() -> Iterator[None]:
    """Earlier versions replace LongRoPE's buffer of frequencies in each call, which capture would refuse.

    They do so before they read it, so no call depends on the one before, and the assignment can be dropped.
    """
    replaced: list[tuple[torch.nn.Module, str, torch.Tensor | None]] = []

    def note(module: torch.nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if current_recorder() is not None and name.endswith("inv_freq") and name in module._buffers:
            kind = getattr(module, "rope_type", None)
            if isinstance(kind, dict):  # one for each type of layer
                kind = kind.get(name.removesuffix("_inv_freq").removesuffix("_original"))
            if kind == "longrope":
                replaced.append((module, name, module._buffers[name]))

    with register_module_buffer_registration_hook(note):
        try:
            yield
        finally:
            for module, name, buffer in reversed(replaced):
                module._buffers[name] = buffer
