"""What differs between the supported versions of transformers, found by looking rather than by number."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_buffer_registration_hook
from transformers import Cache, GenerationConfig, GenerationMixin
from transformers.generation import utils

from meshwright import torch_compat
from meshwright.capture.recorder import current_recorder

CACHE: str = utils.ALL_CACHE_NAMES[0]
"""The cache's usual name in `forward`, `generate` and their outputs: `cache`, or `past_key_values`."""
CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
"""Every name that it can have. Mamba's is `cache_params` wherever the usual one is `past_key_values`."""
STREAMS_FIRST = not hasattr(utils, "StopCheck")
"""Whether `generate` gives a token to the streamer before it asks the stopping criteria, or after."""
_DROPS_MASK = "_mask_length" in inspect.get_annotations(GenerationConfig)
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def cache_argument(forward: Callable[..., Any]) -> str | None:
    """The name under which a model's own `forward` takes its cache, if it takes one."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in CACHE_ARGUMENTS if name in parameters), None)


def mask_without_padding(forward: Callable[..., Any], ids: torch.Tensor) -> dict[str, torch.Tensor]:
    """What `generate` passes for a prompt without padding: a mask of ones, or in later versions none."""
    if _DROPS_MASK or "attention_mask" not in inspect.signature(forward).parameters:
        return {}
    return {"attention_mask": torch.ones_like(ids)}


class GenerationBackports:
    """What later versions of `generate` do by themselves, for a class that precedes the model's own."""

    def _prepare_cache_for_generation(self, config: Any, kwargs: Any, *args: Any, **options: Any) -> Any:
        """Marks a cache that the caller passed, and may therefore look into."""
        for name in CACHE_ARGUMENTS:
            if isinstance(kwargs.get(name), Cache):
                kwargs[name]._is_user_defined = True
        return super()._prepare_cache_for_generation(config, kwargs, *args, **options)  # type: ignore[misc]

    def _optimize_model_for_decode(self) -> Any:
        """Older transformers change the experts' kernel here. The backend has chosen it already."""
        return contextlib.nullcontext()

    def _prefill(self: Any, input_ids: Any, config: Any, kwargs: Any, *args: Any, **options: Any) -> Any:
        """Drops a mask of ones, for which every later step would copy the cache once for each query head."""
        mask = kwargs.get("attention_mask")
        may_drop = not _DROPS_MASK and mask is not None and _has_usual_steps(self, kwargs)
        is_needless = may_drop and bool(mask.all())  # read now, while the device has little to finish
        outputs = super()._prefill(input_ids, config, kwargs, *args, **options)  # type: ignore[misc]
        if is_needless:
            kwargs["attention_mask"] = None
        return outputs


def _has_usual_steps(model: Any, kwargs: dict[str, Any]) -> bool:
    """A model that prepares its own steps may count the tokens in the mask."""
    is_usual = all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in _STEP_METHODS)
    is_usual = is_usual and not model.config.is_encoder_decoder  # whose mask is the encoder's
    return is_usual and isinstance(kwargs.get(CACHE), Cache) and bool(kwargs.get("use_cache"))


@contextlib.contextmanager
def undoing_longrope_assignments(model: torch.nn.Module) -> Iterator[None]:
    """Earlier versions replace LongRoPE's buffer of frequencies in each call, which capture would refuse.

    They do so before they read it, so no call depends on the one before, and the assignment can be dropped.
    So can that of the long frequencies, which later versions keep once they have computed them.
    """
    rotaries = [(vars(each), set(vars(each))) for each in model.modules() if "rope_type" in vars(each)]
    replaced: list[tuple[torch.nn.Module, str, torch.Tensor | None]] = []

    def note(module: torch.nn.Module, name: str, buffer: torch.Tensor | None) -> None:
        if (
            current_recorder() is not None
            and name.endswith("inv_freq")
            and name in torch_compat.buffer_table(module)
        ):
            kind = getattr(module, "rope_type", None)
            if isinstance(kind, dict):  # one for each type of layer
                kind = kind.get(name.removesuffix("_inv_freq").removesuffix("_original"))
            if kind == "longrope":
                replaced.append((module, name, torch_compat.buffer_table(module)[name]))

    with register_module_buffer_registration_hook(note):
        try:
            yield
        finally:
            for module, name, buffer in reversed(replaced):
                torch_compat.buffer_table(module)[name] = buffer
            for attributes, before in rotaries:
                for name in [name for name in attributes.keys() - before if name.endswith("long_inv_freq")]:
                    del attributes[name]


def cache_in(kwargs: dict[str, Any]) -> Any:
    return next((kwargs[name] for name in CACHE_ARGUMENTS if kwargs.get(name) is not None), None)
