"""A Hugging Face model with an example call, made from its config: to plan it, or to verify its split."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from meshwright.errors import LoadError
from meshwright.hf import meta_model, weight_mapping
from meshwright.hf.compat import cache_argument
from meshwright.hf.input_shapes import Inputs, UnknownInput, main_input
from meshwright.hf.model_classes import saved_class
from meshwright.hf.repository import Repository
from meshwright.weights.names import named_weights

_PLANNED_TOKENS, _VERIFIED_TOKENS = 256, 16
_OWN_CALL = "Write a function that returns (model, args, kwargs), and give it as file.py:function."


@dataclass(frozen=True)
class Example:
    model: Any
    kwargs: dict[str, Any]
    description: str
    """Such as "bfloat16, batch 16 x 8192 tokens"."""


def to_plan(repository: Repository, batch: int, seq: int | None, dtype: str | None, train: bool) -> Example:
    """Reads only config.json; the parameters have no values. A causal model fills a KV cache."""
    config = repository.config()
    chosen = meta_model.choose_dtype(dtype, config, {}, has_bfloat16=True)
    model = meta_model.build(repository, config, chosen, saved_class(config, repository)).train(train)
    example = _example(Inputs(model, batch, chosen), seq, _PLANNED_TOKENS, train)
    if not train and model.can_generate() and not config.is_encoder_decoder:
        example.kwargs.update(_first_step(model))
    return example


def training_inputs(model: Any, batch: int, seq: int | None) -> dict[str, Any]:
    """Of the right shapes, with labels."""
    return Inputs(model, batch, model.dtype).call(seq, _PLANNED_TOKENS, with_labels=True)


def to_verify(repository: Repository, batch: int, seq: int | None, dtype: str | None, train: bool) -> Example:
    """Real weights and seeded inputs. The model is in eval mode, since dropout would differ between runs."""
    config, stored = repository.config(), repository.tensors()
    chosen = meta_model.choose_dtype(dtype or "float32", config, stored, has_bfloat16=True)
    model = meta_model.build(repository, config, chosen, saved_class(config, repository))
    inputs = Inputs(model, batch, chosen, torch.Generator().manual_seed(0))
    example = _example(inputs, seq, _VERIFIED_TOKENS, train)
    sources = weight_mapping.match(model, stored, repository.name)
    for name, tensor in named_weights(model).items():
        if name in sources:
            values = sources[name].read({}).to(tensor.dtype)
            if isinstance(tensor, torch.nn.Parameter):
                values = torch.nn.Parameter(values, tensor.requires_grad)
            torch.utils.swap_tensors(tensor, values)  # in place, so tied weights stay tied
    return example


def _first_step(model: Any) -> dict[str, Any]:
    """As `generate` reads a prompt: it keeps the keys and values, and only the last token's logits."""
    parameters = inspect.signature(model.forward).parameters
    kwargs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    name = cache_argument(model.forward)
    if name and model._supports_default_dynamic_cache():
        kwargs |= {name: DynamicCache(config=model.config.get_text_config(decoder=True)), "use_cache": True}
    return kwargs


def _example(inputs: Inputs, seq: int | None, default_tokens: int, train: bool) -> Example:
    model, main = inputs.model, main_input(inputs.model)
    try:
        kwargs = inputs.call(seq, default_tokens, train)
    except UnknownInput as error:
        raise LoadError(f"{error} {_OWN_CALL}") from None
    has_tokens = any(name.endswith("input_ids") for name in kwargs)
    if seq is not None and not has_tokens and main != "input_values":
        raise LoadError(f"{type(model).__name__} takes no sequence of tokens. Leave out --seq.")
    sizes = " x ".join(map(str, kwargs[main].shape[1:]))
    sizes = f"{inputs.length(seq, default_tokens)} tokens" if has_tokens else sizes
    return Example(
        model, kwargs, f"{str(inputs.dtype).removeprefix('torch.')}, batch {inputs.batch} x {sizes}"
    )
