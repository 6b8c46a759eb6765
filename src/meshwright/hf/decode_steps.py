"""The forward passes of one `generate`: replayed where the model allows, else eager."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin
from transformers.utils.generic import ModelOutput

from meshwright.hf import logit_pruning, paging
from meshwright.hf.compat import cache_in
from meshwright.hf.context_length import context_length
from meshwright.hf.graph_steps import STEP_TENSORS, GraphSteps
from meshwright.runtime.graph_replay import GraphReplays, NotReplayable
from meshwright.runtime.module import engine_of


class Steps:
    logits: Tensor
    """Of the latest step's last token. The next step may overwrite them."""

    def __init__(
        self, model: Any, replays: GraphReplays, kwargs: dict[str, Any], most_steps: int, shows_cache: bool
    ) -> None:
        """With `shows_cache`, the user gets the cache in `kwargs`, which must end as usual."""
        self._model, self._engine, self._replays = model, engine_of(model), replays
        self.kwargs, self._most_steps, self._shows_cache = kwargs, most_steps, shows_cache
        self._replayed: GraphSteps | None = None
        self._first: Mapping[str, Any] = {}
        self._context = context_length(model.config)
        self._taken = self._in_kwargs = 0
        self._prepares_itself = _overrides(model, "prepare_inputs_for_generation")
        self._updates_itself = _overrides(model, "_update_model_kwargs_for_generation")

    def prefill(self, ids: Tensor, config: Any) -> Any:
        """Gives the model's outputs."""
        self._receive(outputs := self._model._prefill(ids, config, self.kwargs, is_first_iteration=True))
        if not (self._prepares_itself or self._updates_itself):
            # A branch on these is then decided without a word from the device.
            for name in ("attention_mask", "position_ids"):
                if isinstance(self.kwargs.get(name), Tensor):
                    self.kwargs[name] = self.kwargs[name].cpu()
        return outputs

    @property
    def likeliest(self) -> Tensor | None:
        """The tokens with the largest `logits`, if the step has found them already."""
        return self._replayed.tokens if self._replayed else None

    def may_run_ahead(self, length: int) -> bool:
        """Whether the step for a sequence this long can be taken before it is known to be needed.

        The first is not, since preparing it would hold up the first token.
        """
        latest = self._engine.latest
        if self._replays.is_on_host:
            return False
        if not 0 < self._taken < self._most_steps or (self._context and length > self._context):
            return False
        if self._replayed:
            return not self._replayed.has_side_effects
        return not (
            self._shows_cache or not latest or self._engine.ran_as_written or latest.graph.has_side_effects
        )

    def advance(self, tokens: Tensor, sequences: Callable[[], Tensor]) -> None:
        """The step for `tokens`. `sequences` gives the whole rows that end with them."""
        eager_step = functools.cache(lambda: self._eager_step(sequences()))
        try:
            if not self._taken and self._most_steps >= self._replays.fewest_steps:
                with logit_pruning.paused(cache_in(self.kwargs)):  # two ways are compared
                    self._start_replaying(sequences(), eager_step)
            elif self._replayed:
                with logit_pruning.step(cache_in(self.kwargs)):
                    self._replay(self._replayed, tokens, sequences)
        except NotReplayable as obstacle:
            self._replays.say_once(str(obstacle))
            self._stop_replaying(self._taken)
        self.logits = self._replayed.logits if self._replayed else eager_step()
        self._taken += 1

    def finish(self, needed: int) -> None:
        """Only the first `needed` steps count."""
        if self._replayed and self._shows_cache:
            self._stop_replaying(min(needed, self._taken))
        elif self._replayed:
            self._replayed.release()

    def _eager_step(self, sequences: Tensor) -> Tensor:
        self._receive(self._model(**self._inputs(sequences), return_dict=True))
        self._in_kwargs += 1
        return self.logits

    def _receive(self, outputs: Any) -> None:
        self.kwargs = self._model._update_model_kwargs_for_generation(
            outputs, self.kwargs, is_encoder_decoder=self._model.config.is_encoder_decoder
        )
        self.logits = outputs.logits[:, -1]

    def _inputs(self, sequences: Tensor, **changes: Any) -> dict[str, Any]:
        while self._in_kwargs < self._taken:  # replayed steps leave the mask and the positions behind
            self.kwargs = self._model._update_model_kwargs_for_generation(ModelOutput(), self.kwargs)
            self._in_kwargs += 1
        new = 1 if self.kwargs.get("use_cache") else None
        inputs: dict[str, Any] = self._model.prepare_inputs_for_generation(
            sequences, next_sequence_length=new, **self.kwargs | changes
        )
        return inputs

    def _start_replaying(self, sequences: Tensor, eager_step: Callable[[], Tensor]) -> None:
        replays, mode = self._replays, self._engine.guard.mode
        self._first = inputs = self._inputs(sequences)
        replays.require(replays.refusals.get(mode) or self._obstacle(inputs))
        steps = GraphSteps(self._model, replays, inputs, self.logits, self._most_steps)
        if self._prepares_itself:
            steps.forget_positions()
        try:
            steps.start(eager_step)
        except NotReplayable as obstacle:
            replays.refusals[mode] = str(obstacle)
            steps.release()
            raise
        self._replayed = steps

    def _obstacle(self, inputs: Mapping[str, Any]) -> str:
        caches = [each for each in inputs.values() if isinstance(each, Cache)]
        others = [
            name
            for name, each in inputs.items()
            if name not in (*STEP_TENSORS, "attention_mask")
            and not isinstance(each, Cache | bool | int | float | str | None)
        ]
        if self._engine.is_observed:
            return "a tracer or a dispatch mode is watching torch's operators"
        if not caches:
            return "it runs without a cache"
        if len(caches) > 1 or not paging.holds_only_keys_and_values(caches[0]):
            return "the model's cache holds more than the keys and values of each layer"
        if others or self._updates_itself or inputs["input_ids"].shape[1:] != (1,):
            return f"the model takes {others[0] if others else 'inputs of its own'} in each step"
        return ""

    def _replay(self, steps: GraphSteps, tokens: Tensor, sequences: Callable[[], Tensor]) -> None:
        if self._prepares_itself:
            tokens = self._as_prepared(steps, sequences())
        if tokens is not steps.tokens:
            steps.tokens.copy_(tokens)
        steps.advance()

    def _as_prepared(self, steps: GraphSteps, sequences: Tensor) -> Tensor:
        """The tokens, if the model's own preparation asks for a step like the first one."""
        name = next(name for name, each in self._first.items() if isinstance(each, Cache))
        cache = _CacheOfLength(steps.length)
        inputs = self._inputs(sequences, **{name: cache})
        expected = {**self._first, name: cache, "attention_mask": self.kwargs.get("attention_mask")}
        for key in expected | inputs:
            found, wanted = inputs.get(key), expected.get(key)
            is_alike = key in STEP_TENSORS and getattr(found, "shape", None) == getattr(wanted, "shape", None)
            if not (is_alike or found is wanted):
                raise NotReplayable(f"the model changes its {key} in the middle of a sequence")
        if steps.position_ids is not None:
            steps.position_ids.copy_(inputs["position_ids"])
        return torch.flatten(inputs["input_ids"])

    def _stop_replaying(self, taken: int) -> None:
        steps, self._replayed = self._replayed, None
        if steps:
            steps.release()
            steps.hand_back(steps.length - (self._taken - taken))


class _CacheOfLength(Cache):
    def __init__(self, length: int) -> None:
        super().__init__(layers=[])
        self._length = length

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


def _overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(GenerationMixin, method)
