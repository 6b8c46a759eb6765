"""Chooses each request's token on the device, with its own settings and its own random numbers.

Nothing here waits for the device. What the host needs arrives later, through the `Readout`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.ranking import descending, likeliest
from meshwright.backends.transfers import Transfers
from meshwright.serving.errors import RequestError
from meshwright.serving.generation import Generation, Logprobs, Outcome
from meshwright.serving.paged_runner import fill_in
from meshwright.serving.scheduler import Work

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True)
class Readout:
    chosen: Tensor | None
    """On the device: a token for each piece of work that samples."""
    outcomes: Callable[[], list[Outcome]]
    """Waits for this step alone."""


def not_finite() -> Outcome:
    message = "The model's output for this input is not finite. Start the server with a wider --dtype."
    return Outcome(error=RequestError(message, code="not_finite", status=422))


class Sampler:
    def __init__(self, transfers: Transfers, device: torch.device) -> None:
        self._transfers, self._device = transfers, device

    def __call__(self, step: Sequence[Work[Any]], logits: Tensor) -> Readout:
        """`logits` has the rows of each piece of work in turn."""
        ends = np.cumsum([work.logits for work in step]).tolist()
        sampling = [(work.sequence, end - 1) for work, end in zip(step, ends, strict=True) if work.samples]
        chosen, results = None, self._on_host()
        if sampling:
            chosen, tops = self._choose(
                [each for each, _ in sampling], self._rows(logits, [at for _, at in sampling])
            )
            results = self._on_host(chosen, tops)
        scores = self._score(step, ends, logits, chosen)

        def outcomes() -> list[Outcome]:
            samples, scored, found = zip(*results(), strict=True), iter(scores()), []
            for work in step:
                token, top = next(samples) if work.samples else (None, 0.0)
                own = [next(scored) for _ in range(work.logits * (work.sequence.params.logprobs is not None))]
                if not math.isfinite(top) or any(math.isnan(each.logprob) for each in own):
                    found.append(not_finite())
                else:
                    found.append(Outcome(token, own.pop() if own and work.samples else None, tuple(own)))
            return found

        return Readout(chosen, outcomes)

    def _choose(self, generations: Sequence[Generation], logits: Tensor) -> tuple[Tensor, Tensor]:
        """Also each row's largest score, which is finite unless something has gone wrong."""
        scores = logits.to(torch.float32, copy=True)
        self._adjust(generations, scores)
        tokens = likeliest(scores)
        tops = scores.gather(1, tokens[:, None])
        if rows := [row for row, each in enumerate(generations) if each.params.temperature]:
            drawing = [generations[row] for row in rows]
            temperatures = self._column([each.params.temperature for each in drawing])
            weights = self._rows(scores, rows).sub_(self._rows(tops, rows)).div_(temperatures).exp_()
            tokens[self._indices(rows)] = self._draw(drawing, self._truncated(drawing, weights))
        return tokens, tops[:, 0]

    def _adjust(self, generations: Sequence[Generation], scores: Tensor) -> None:
        flat, width = scores.view(-1), scores.shape[1]
        scaled: dict[int, float] = {}
        added: dict[int, float] = {}
        for row, each in enumerate(generations):
            params, first = each.params, row * width
            scaled |= {first + token: params.repetition_penalty for token in each.seen if token < width}
            own = dict(params.logit_bias)
            for token, count in (
                each.counts.items() if params.presence_penalty or params.frequency_penalty else ()
            ):
                own[token] = own.get(token, 0) - params.presence_penalty - count * params.frequency_penalty
            own |= dict.fromkeys(each.banned, -math.inf)
            added |= {first + token: amount for token, amount in own.items() if token < width}
        if scaled:
            places, factors = self._indices(list(scaled)), self._column(list(scaled.values()))[:, 0]
            values = flat[places]
            flat[places] = torch.where(values < 0, values * factors, values / factors)
        if added:
            flat[self._indices(list(added))] += self._column(list(added.values()))[:, 0]
        for row, each in enumerate(generations):
            if each.constraint and not each.is_done:
                hidden, allowed = np.ones(width, bool), each.constraint.allowed()[:width]
                hidden[: len(allowed)] = ~allowed
                scores[row].masked_fill_(self._to_device(hidden), -math.inf)

    def _truncated(self, generations: Sequence[Generation], weights: Tensor) -> Tensor:
        """By top-k, top-p and min-p in turn. Each row's largest weight is 1. Equal ones share their fate."""
        width, params = weights.shape[1], [each.params for each in generations]
        rows = [row for row, each in enumerate(params) if 0 < each.top_k < width or each.top_p < 1]
        if not (rows or any(each.min_p for each in params)):
            return weights
        least = self._column([each.min_p for each in params])
        if rows:
            ordered = descending(self._rows(weights, rows))
            sums = ordered.cumsum(1)
            last = self._indices([min(params[row].top_k or width, width) - 1 for row in rows])[:, None]
            shares = self._column([params[row].top_p if params[row].top_p < 1 else math.inf for row in rows])
            last = torch.minimum(last, (sums < shares * sums.gather(1, last)).sum(1, keepdim=True))
            at = self._indices(rows)
            least[at] = torch.maximum(least[at], ordered.gather(1, last))
        return weights.masked_fill_(weights < least, 0)

    def _draw(self, generations: Sequence[Generation], weights: Tensor) -> Tensor:
        """A block of tokens by its weight, and then a token in it, each by the exponential race.

        A race among all tokens would need a random number for each. One number and a cumulative sum would
        choose another token after the slightest rounding, and so make the answer depend on the batch.
        """
        count, width = weights.shape
        side = math.isqrt(width - 1) + 1
        times = np.stack([each.random.standard_exponential((2, side), np.float32) for each in generations], 1)
        speeds = self._to_device(1 / np.maximum(times, np.float32(1e-30)))
        blocks = F.pad(weights, (0, side * side - width)).view(count, side, side)
        block = likeliest(blocks.sum(2) * speeds[0])
        inside = blocks.gather(1, block[:, None, None].expand(-1, 1, side))[:, 0]
        return (block * side + likeliest(inside * speeds[1])).clamp_(max=width - 1)

    def _score(
        self, step: Sequence[Work[Any]], ends: Sequence[int], logits: Tensor, chosen: Tensor | None
    ) -> Callable[[], list[Logprobs]]:
        """For each row of the work that asks for it: the next token of the prompt, or the chosen one."""
        rows: list[int] = []
        targets: list[int] = []
        wanted: list[int] = []
        samples = 0
        for work, end in zip(step, ends, strict=True):
            if work.logits and (top := work.sequence.params.logprobs) is not None:
                rows += range(end - work.logits, end)
                targets += work.sequence.tokens[work.end - work.logits + 1 : work.end + 1 - work.samples]
                targets += [-1 - samples] * work.samples
                wanted += [top] * work.logits
            samples += work.samples
        if not rows:
            return list
        tokens = self._indices(targets)
        fill_in(tokens, chosen)
        logprobs = self._rows(logits, rows).float().log_softmax(1).clamp_(min=_LEAST_LOGPROB)
        best = logprobs.topk(min(max(1, *wanted), logprobs.shape[1]))
        results = self._on_host(tokens, logprobs.gather(1, tokens[:, None])[:, 0], best.indices, best.values)
        return lambda: [
            Logprobs(token, value, list(zip(ids[:top], values, strict=False)))
            for top, token, value, ids, values in zip(wanted, *results(), strict=True)
        ]

    def _on_host(self, *tensors: Tensor) -> Callable[[], Any]:
        arrivals = [self._transfers.to_host(each) for each in tensors]
        return lambda: [each().tolist() for each in arrivals]

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor if len(rows) == len(tensor) else tensor[self._indices(rows)]

    def _indices(self, numbers: list[int]) -> Tensor:
        return self._to_device(np.array(numbers, np.int64))

    def _column(self, numbers: list[float]) -> Tensor:
        return self._to_device(np.array(numbers, np.float32)[:, None])

    def _to_device(self, array: Any) -> Tensor:
        return self._transfers.to_device(torch.from_numpy(array), self._device)


def read_vectors(transfers: Transfers, _: Sequence[Work[Any]], vectors: Tensor) -> Readout:
    """In the sampler's place, for embeddings."""
    arrival = transfers.to_host(vectors)
    return Readout(
        None,
        lambda: [
            Outcome(vector=each) if np.isfinite(each).all() else not_finite() for each in arrival().numpy()
        ],
    )
