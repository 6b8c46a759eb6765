"""Lets the steps of `generate` leave out the logits that cannot decide its choice of a token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers.generation import logits_process as known

from meshwright import torch_compat
from meshwright.backends.cpu.topk_head import MOST_WANTED, TopKPruning
from meshwright.hf.callbacks import has_users_own
from meshwright.runtime.module import engine_of

_BANNING_THE_END = (known.MinLengthLogitsProcessor, known.MinNewTokensLengthLogitsProcessor)
_FEWEST_TOKENS = 8
"""Preparing the pruning takes as long as a few steps save."""

_by_cache: dict[int, TopKPruning] = {}
"""A loop's steps are known by its cache, since its callbacks may call the model too, and want every logit."""


@contextlib.contextmanager
def loop(model: Any, prompt: torch.Tensor, cache: object, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Around a loop for greedy search and sampling, which is given `arguments`."""
    config = arguments["generation_config"]
    wanted = _deciding(arguments["logits_processor"], config.do_sample)
    is_long = (config.max_length or 0) - prompt.shape[1] >= _FEWEST_TOKENS
    if cache is None or wanted > MOST_WANTED or not is_long or _is_seen(model, cache, arguments):
        wanted = 0
    # A rank gets its peers' logits, so all leave out the same or none does.
    if all(report == [wanted] for report in engine_of(model).world.numbers(wanted)) and wanted:
        _by_cache[id(cache)] = TopKPruning(wanted)
    try:
        yield
    finally:
        _by_cache.pop(id(cache), None)


def step(cache: object) -> contextlib.AbstractContextManager[None]:
    pruning = _by_cache.get(id(cache))
    return pruning.applied() if pruning else contextlib.nullcontext()


@contextlib.contextmanager
def paused(cache: object) -> Iterator[None]:
    pruning = _by_cache.pop(id(cache), None)
    try:
        yield
    finally:
        if pruning:
            _by_cache[id(cache)] = pruning


def _is_seen(model: Any, cache: object, arguments: Mapping[str, Any]) -> bool:
    """Whether the user's code may get the logits of a call with this cache."""
    config = arguments["generation_config"]
    has_hooks = torch_compat.hooks_of(model).forward or torch_compat.global_hooks().forward
    callbacks = (*arguments["stopping_criteria"], arguments.get("streamer"))
    shares_cache = getattr(cache, "_is_user_defined", False) and has_users_own(callbacks)
    is_returned = config.output_scores or config.output_logits
    return bool(has_hooks or shares_cache or is_returned or "forward" in vars(model))


def _deciding(processors: Iterable[Any], samples: bool) -> int:
    """How many of the largest logits decide the choice. 0 if any logit may."""
    banned = 0
    for each in processors:
        if type(each) in _BANNING_THE_END:
            banned += each.eos_token_id.numel()
        elif type(each) is known.TopKLogitsWarper and each.filter_value == -float("inf"):
            return banned + int(each.top_k)
        elif type(each) is not known.TemperatureLogitsWarper:
            return 0
    return 0 if samples else banned + 1
