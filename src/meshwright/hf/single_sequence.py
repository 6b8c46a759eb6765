"""One sequence with the model's own cache, taken a step at a time as `generate` would take it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import BatchFeature, GenerationMixin

from meshwright.errors import LoadError
from meshwright.hf import sampling
from meshwright.hf.compat import cache_in
from meshwright.hf.decode_steps import Steps
from meshwright.hf.model import SplitPretrainedModel
from meshwright.runtime.graph_replay import HostReplays
from meshwright.runtime.guards.shard_access import gathering_for_methods
from meshwright.runtime.module import engine_of

_PLAIN = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "cache_implementation": None,
    "return_dict_in_generate": False,
}


class _Prepared(Exception):
    """Carries the arguments of the decoding loop out of `generate`."""


class SingleSequence:
    """Every rank makes the same calls on this."""

    def __init__(self, model: Any, tokens: list[int], media: Mapping[str, Any], most_tokens: int) -> None:
        """`media` is whatever else the model's processor has made."""
        self._model, self._engine = model, engine_of(model)
        ids = torch.tensor([tokens], device="cpu")
        inputs = BatchFeature({"input_ids": ids, "attention_mask": torch.ones_like(ids), **media})
        self._ids, arguments = self._prepared(
            inputs.to(model.dtype).to(self._engine.world.device), most_tokens
        )
        replays = self._engine.replays or HostReplays(self._engine.world, lambda: False)
        obstacle = sampling.obstacle_in(model, replays, self._ids, arguments)
        steps = 0 if any(self._engine.world.exchange(obstacle.encode())) else most_tokens - 1
        self._config = arguments.pop("generation_config")
        del arguments["logits_processor"], arguments["stopping_criteria"]
        self._steps = Steps(model, replays, arguments, steps, shows_cache=False)

    @property
    def cache(self) -> Any:
        return cache_in(self._steps.kwargs)

    def prefill(self, rows: int) -> Tensor:
        """The logits of the last `rows` tokens."""
        if rows > 1 and "logits_to_keep" in self._steps.kwargs:
            self._steps.kwargs["logits_to_keep"] = 0
        self._engine.check(self._engine.arguments([self._ids], {}))  # preparing may have set attributes
        with self._stepping():
            logits: Tensor = self._steps.prefill(self._ids, self._config).logits[0, -rows:]
        if "logits_to_keep" in self._steps.kwargs:
            self._steps.kwargs["logits_to_keep"] = 1
        return logits

    def advance(self, token: int) -> Tensor:
        """Its logits, as one row. The next step may overwrite them."""
        new = self._engine.backend.transfers.to_device(torch.tensor([token], device="cpu"), self._ids.device)
        self._ids = torch.cat([self._ids, new[None]], 1)
        with self._stepping():
            self._steps.advance(new, lambda: self._ids)
        return self._steps.logits

    def close(self) -> None:
        self._steps.finish(0)

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        with torch.no_grad(), gathering_for_methods(self._model), self._engine.trusting():
            yield

    def _prepared(self, inputs: Mapping[str, Any], most_tokens: int) -> tuple[Tensor, dict[str, Any]]:
        def loop(model: Any, input_ids: Tensor, **arguments: Any) -> NoReturn:
            raise _Prepared(model, input_ids, arguments)

        own: Any = super(SplitPretrainedModel, self._model)
        try:
            if own._sample.__func__ is GenerationMixin._sample:
                with gathering_for_methods(self._model):
                    own.generate(**inputs, **_PLAIN, max_new_tokens=most_tokens, custom_generate=loop)
        except _Prepared as prepared:
            if prepared.args[0] is self._model:
                return prepared.args[1], prepared.args[2]
        except ValueError as error:
            if "custom_generate" not in str(error):
                raise
        raise LoadError(
            f"{type(self._model).__name__} generates in a loop of its own, so it cannot take requests in "
            "turn. Load it with meshwright.from_pretrained, and call its generate."
        )
