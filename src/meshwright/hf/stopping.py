"""After each token: all ranks chose the same one, and a sequence ends if it ends on any of them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList
from transformers.generation import stopping_criteria as known

from meshwright.capture.graph import bytes_of
from meshwright.distributed.world import World
from meshwright.errors import RankError

_ON_ANY_DEVICE = (
    known.EosTokenCriteria,
    known.MaxLengthCriteria,
    known.MaxTimeCriteria,
    known.StopStringCriteria,
)


class AgreedCriteria(StoppingCriteriaList):
    """For transformers' own loops."""

    def __init__(self, criteria: Iterable[Any], world: World) -> None:
        super().__init__(criteria)
        self._world = world

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = super().__call__(input_ids, scores, **kwargs)
        return agreed(self._world, input_ids[:, -1], done)


def evaluate(
    criteria: Iterable[Any], on_host: Tensor, on_device: Callable[[], Tensor], scores: Any
) -> Tensor:
    """On the host: which rows are done. The user's own criteria get the sequences on the device."""
    done = torch.zeros(len(on_host), dtype=torch.bool, device="cpu")
    for each in criteria:
        verdict = each(on_host if type(each) in _ON_ANY_DEVICE else on_device(), scores)
        done = done | (verdict.cpu() if isinstance(verdict, Tensor) else verdict)
    return done.bool()


def agreed(world: World, tokens: Tensor, done: Tensor) -> Tensor:
    if world.size == 1:
        return done
    reports = world.numbers(zlib.crc32(bytes_of(tokens)), *done.tolist())
    if all(report == reports[0] for report in reports):
        return done
    if any(report[0] != reports[0][0] for report in reports):
        raise RankError(
            "The ranks chose different tokens. Give every rank the same generate() options, and logits "
            "processors that draw only from torch's random generator."
        )
    return torch.tensor([report[1:] for report in reports], device="cpu").any(0).to(done.device)
