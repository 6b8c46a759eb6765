"""Tries a model before it is served: whether packing or interleaving requests changes their logits.

The plain calls of the same split model are the oracle. The trials also build the programs that serving needs.
"""

from __future__ import annotations

import random
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from meshwright.hf.packed_cache import NotPageable, PackedModel
from meshwright.hf.single_sequence import SingleSequence
from meshwright.runtime.module import engine_of
from meshwright.serving.paged_runner import PagedRunner
from meshwright.serving.step import Chunk

_STEPS = (
    ((0, 0, 5), (1, 0, 4), (2, 0, 2)),
    ((1, 4, 5), (0, 5, 11), (2, 2, 3)),
    ((0, 11, 12), (1, 5, 6), (2, 3, 4)),
    ((1, 6, 7),),
)
"""Each chunk's text, start and end: prompts, a later chunk among single tokens, a batch, and one token."""
_LENGTH, _PAGES = 12, 13
"""A program takes equal sizes for the same. So the pages, tokens, chunks and logits all differ in number."""


class Trials:
    """Every rank makes the same calls on this."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model, self._engine = model, engine_of(model)
        generator = random.Random(0)
        ordinary = range(vocabulary // 8, max(vocabulary // 4, 1))  # special tokens come first or last
        self._texts = [generator.choices(ordinary, k=_LENGTH) for _ in _STEPS[0]]
        self._first, logits = self._started(0, _STEPS[0][0][2])
        self.width = logits.shape[1]
        """Of the logits."""

    def paged_runner(self, page_size: int, most_rows: int, most_tokens: int) -> PagedRunner:
        """Raises `NotPageable` if there is none that gives the right results."""
        runner = PagedRunner(PackedModel(self._model, self._first.cache), self._engine, page_size, most_rows)
        each = -(-_LENGTH // page_size)
        runner.allocate(_PAGES * each - 1)
        pages = [list(range(1 + text * each, 1 + (text + 1) * each)) for text in range(len(self._texts))]
        found: list[Tensor] = []
        wanted: list[tuple[int, int]] = []
        try:
            for step in _STEPS:
                chunks = [Chunk(t, start, self._texts[t][start:end], 1, pages[t]) for t, start, end in step]
                chunks[0] = replace(chunks[0], logits=int(step is not _STEPS[0]))
                wanted += [(each.sequence, each.start + len(each.tokens)) for each in chunks if each.logits]
                found.append(runner.run(chunks).clone())
            runner.prepare(most_tokens)
        finally:
            runner.release()
        # These come last. After a few calls that each set an attribute, the model is captured no more.
        if not self._is_close(torch.cat(found), torch.cat([self._started(*each)[1] for each in wanted])):
            raise NotPageable("a trial with several requests in one step gave other logits")
        return runner

    def can_interleave(self) -> bool:
        """Whether a sequence's state is all in its cache, and none in the model."""
        sequence = self._started(0, 4)[0]
        expected = [sequence.advance(token).clone() for token in self._texts[0][4:6]]
        first, second = self._started(0, 4)[0], self._started(1, 7)[0]
        latest, is_same = [self._engine.latest], True
        for token, wanted in zip(self._texts[0][4:6], expected, strict=True):
            is_same &= self._is_close(first.advance(token), wanted)
            second.advance(token)
        graphs = [each.graph for each in (*latest, self._engine.latest) if each]
        # Dynamic RoPE starts to keep state only at a length that no trial reaches.
        is_dynamic = any("dynamic" in str(vars(each).get("rope_type")) for each in self._model.modules())
        return (
            is_same
            and not (self._engine.world.has_pieces or is_dynamic)
            and all(each.can_repeat for each in graphs)
        )

    def _started(self, text: int, length: int) -> tuple[SingleSequence, Tensor]:
        sequence = SingleSequence(self._model, self._texts[text][:length], {}, 3)
        return sequence, sequence.prefill(1)

    def _is_close(self, found: Tensor, expected: Tensor) -> bool:
        """On every rank, to half the digits. An offset of all logits would hide an error, and is removed."""
        rounding = torch.finfo(self._model.dtype).eps
        found, expected = (each.cpu().double().nan_to_num(0, 0, 0) for each in (found, expected))
        is_close = found.shape == expected.shape
        if is_close:
            errors, sizes = (each.std(1) for each in (found - expected, expected))
            is_close = bool((errors <= sizes * rounding**0.5 + expected.mean(1).abs() * rounding).all())
        return all(each for (each,) in self._engine.world.numbers(is_close))
