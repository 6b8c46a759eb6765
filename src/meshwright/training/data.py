"""Tells a data loader which part of each batch this rank passes."""

from __future__ import annotations

import torch

from meshwright.capture.object_kinds import INTERNAL
from meshwright.runtime.local_inputs.batch import shard_of
from meshwright.runtime.module import engine_of

OF_TRAINER = f"{INTERNAL}_data_shard"
"""On a model that a trainer holds, which may not be split yet."""


def data_shard(model: torch.nn.Module) -> tuple[int, int]:
    """Which part of the batch this rank passes, and of how many: a `DistributedSampler`'s `rank` and
    `num_replicas`. With whole inputs that is `(0, 1)`."""
    if given := getattr(model, OF_TRAINER, None):
        return given  # type: ignore[no-any-return]
    engine = engine_of(model)
    return shard_of(engine.mesh, engine.searched.execution.data_axes or (), engine.world.rank)
