"""Greedy search and sampling over a paged cache. On an accelerator, the host reads each token a step late.

Only the forward pass runs ahead. Logits processors, the streamer and the stopping criteria are called in
transformers' order and with its arguments, and no random number is drawn for a token that is not kept.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from meshwright import torch_compat
from meshwright.backends.ranking import likeliest
from meshwright.errors import MeshwrightError
from meshwright.hf import stopping
from meshwright.hf.callbacks import has_users_own
from meshwright.hf.compat import CACHE, STREAMS_FIRST
from meshwright.hf.decode_steps import Steps
from meshwright.runtime.graph_replay import GraphReplays
from meshwright.runtime.module import engine_of
from meshwright.weights.names import named_weights


def obstacle_in(model: Any, replays: GraphReplays, prompt: Tensor, arguments: Mapping[str, Any]) -> str:
    """Why only transformers' own loop will do, given the arguments that it would get."""
    config = arguments["generation_config"]
    callbacks = (*arguments["logits_processor"], *arguments["stopping_criteria"], arguments.get("streamer"))
    if not replays.pays_for(_most_steps(prompt, arguments["stopping_criteria"])):
        return "that would be no faster"
    if model.config.is_encoder_decoder:
        return "the model attends to an encoder's output too"
    if torch_compat.hooks_of(model).in_forward or "forward" in vars(model):
        return "the model has hooks that must see each step"
    if torch_compat.global_hooks().in_forward:
        return "torch has hooks that must see each step"
    if config.output_attentions or config.output_hidden_states:
        return "it returns attentions or hidden states"
    if arguments.get("synced_gpus") or config.is_assistant:
        return "it keeps step with another model's generation"
    if _has_users_cache(arguments) and has_users_own(callbacks):
        return (
            "a streamer, a stopping criterion or a logits processor may look into the cache that was passed"
        )
    return ""


class Sampling:
    def __init__(
        self,
        model: Any,
        replays: GraphReplays,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> None:
        """After `replays`, the arguments of transformers' `_sample`."""
        engine, config = engine_of(model), generation_config
        self._world, self._transfers = engine.world, engine.backend.transfers
        self._processors, self._criteria, self._streamer = logits_processor, stopping_criteria, streamer
        self._config, self._prompt = config, input_ids
        self._sequences = input_ids.cpu()
        self._on_device: Tensor | None = input_ids
        self._finished = torch.zeros(len(input_ids), dtype=torch.bool, device="cpu")
        self._pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
        self._scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self._logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        shows_cache = bool(config.return_dict_in_generate) or _has_users_cache(kwargs)
        self._steps = Steps(model, replays, kwargs, _most_steps(input_ids, stopping_criteria), shows_cache)
        is_watched = (
            has_users_own((*logits_processor, *stopping_criteria, streamer)) and not replays.is_on_host
        )
        self._weights = [each for each in named_weights(model).values() if is_watched]
        self._stamps = self._stamp_weights()

    def run(self) -> Any:
        steps = self._steps
        steps.prefill(self._prompt, self._config)
        try:
            while not self._next_token():
                pass
        finally:
            steps.finish(max(0, self._sequences.shape[1] - self._prompt.shape[1] - 1))
        if self._streamer is not None:
            self._streamer.end()
        if not self._config.return_dict_in_generate:
            return self._device_sequences()
        cache = next((each for each in steps.kwargs.values() if isinstance(each, Cache)), None)
        fields: dict[str, Any] = {"scores": self._scores, "logits": self._logits, CACHE: cache}
        fields["sequences"] = self._device_sequences()
        return GenerateDecoderOnlyOutput(**fields)

    def _next_token(self) -> bool:
        """Whether it was the last."""
        tokens, steps = self._choose(), self._steps
        arrival = self._transfers.to_host(tokens)
        is_ahead = steps.may_run_ahead(self._sequences.shape[1] + 1)
        rows = functools.cache(lambda: torch.cat([self._device_sequences(), tokens[:, None]], 1))
        on_device = rows() if self._processors else None  # with whatever a processor has written there
        if is_ahead:
            steps.advance(tokens, rows)
        chosen = arrival()
        self._sequences, self._on_device = torch.cat([self._sequences, chosen[:, None]], 1), on_device
        if self._streamer is not None and STREAMS_FIRST:
            self._streamer.put(chosen)
        done = stopping.evaluate(self._criteria, self._sequences, self._device_sequences, self._scores)
        self._finished |= stopping.agreed(self._world, chosen, done)
        if self._streamer is not None and not STREAMS_FIRST:
            self._streamer.put(chosen)
        if self._finished.all():
            return True
        if self._stamp_weights() != self._stamps:
            raise MeshwrightError(
                "A streamer, a stopping criterion or a logits processor has changed the model's weights, but "
                "on an accelerator the next step is under way by then. Change them between two calls of "
                "generate()."
            )
        if not is_ahead:
            steps.advance(tokens, self._device_sequences)
        return False

    def _choose(self) -> Tensor:
        tokens, samples = self._steps.likeliest, self._config.do_sample
        if tokens is None or samples or self._processors or (self._scores, self._logits) != (None, None):
            scores = logits = self._steps.logits.to(torch.float32, copy=True)
            if self._processors:
                scores = self._processors(self._device_sequences(), logits)
            self._scores = None if self._scores is None else (*self._scores, scores)
            self._logits = None if self._logits is None else (*self._logits, logits)
            tokens = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if samples else likeliest(scores)
        if self._pads and self._finished.any():
            finished = self._transfers.to_device(self._finished, tokens.device)
            return torch.where(finished, self._config._pad_token_tensor, tokens)
        return tokens

    def _stamp_weights(self) -> list[tuple[int, int]]:
        return [(each.data_ptr(), torch_compat.version_of(each)) for each in self._weights]

    def _device_sequences(self) -> Tensor:
        if self._on_device is None:
            self._on_device = self._transfers.to_device(self._sequences, self._world.device)
        return self._on_device


def _most_steps(prompt: Tensor, criteria: Any) -> int:
    return int((criteria.max_length or 1 << 40) - prompt.shape[1] - 1)


def _has_users_cache(arguments: Mapping[str, Any]) -> bool:
    return any(getattr(each, "_is_user_defined", False) for each in arguments.values())
