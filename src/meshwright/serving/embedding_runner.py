"""Runs the steps of an encoder on one rank. Each chunk is a whole text, and gives one vector."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.hf.pooling import Pooling
from meshwright.runtime.module import engine_of
from meshwright.serving.runner import Result, attempt
from meshwright.serving.step import Chunk, Step


class EmbeddingRunner:
    def __init__(self, model: Any, pooling: Pooling, padding: int) -> None:
        self._model, self._engine, self._pooling, self._padding = model, engine_of(model), pooling, padding
        has_cache = getattr(model.config, "use_cache", False) and getattr(model.config, "is_decoder", True)
        self._options = {"use_cache": False} if has_cache else {}

    def run(self, step: Step, _: Tensor | None) -> Result:
        vectors: dict[int, Tensor] = {}
        failures: dict[int, str] = {}
        # Texts of similar lengths share a call, so that at most half of it is padding.
        for _key, group in itertools.groupby(sorted(step.unpaged, key=_size_class), _size_class):
            calls = [list(group)]
            while calls:
                chunks = calls.pop()
                found = attempt(self._engine.world, functools.partial(self.embed, [c.tokens for c in chunks]))
                if not isinstance(found, str):
                    vectors.update(zip((each.sequence for each in chunks), found, strict=True))
                elif len(chunks) > 1:
                    calls += [[each] for each in chunks]
                else:
                    failures[chunks[0].sequence] = found
        rows = [vectors[each.sequence] for each in step.unpaged if each.sequence in vectors]
        return Result(torch.stack(rows) if rows else None, failures)

    def close(self) -> None:
        """It keeps nothing between steps."""

    def embed(self, texts: Sequence[list[int]]) -> Tensor:
        lengths = torch.tensor([len(each) for each in texts], device="cpu")
        longest, device = int(lengths.max()), self._engine.world.device
        ids = torch.tensor([each + [self._padding] * (longest - len(each)) for each in texts], device="cpu")
        mask = (torch.arange(longest, device="cpu") < lengths[:, None]).long()
        states = self._model(input_ids=ids, attention_mask=mask, **self._options).last_hidden_state
        return self._pooling(states, self._engine.backend.transfers.to_device(mask, device))


def _size_class(chunk: Chunk) -> int:
    return len(chunk.tokens).bit_length()
