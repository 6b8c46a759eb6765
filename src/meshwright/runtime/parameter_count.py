"""transformers' and diffusers' `num_parameters`, for a module that holds shards."""

from __future__ import annotations

import math

import torch

from meshwright.capture.object_kinds import IS_INTERNAL
from meshwright.weights.shard import shard_in


class ParameterCount:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        parts = self._module.named_modules() if exclude_embeddings else ()
        left_out = {f"{path}.weight" for path, part in parts if isinstance(part, torch.nn.Embedding)}
        return sum(
            math.prod(shard.shape) if (shard := shard_in(each)) else each.numel()
            for name, each in self._module.named_parameters()
            if (each.requires_grad or not only_trainable) and name not in left_out
        )


setattr(ParameterCount, IS_INTERNAL, True)


def count_whole(model: torch.nn.Module) -> None:
    """Also in the models inside it, such as its vision tower."""
    for part in model.modules():
        method = getattr(type(part), "num_parameters", None)
        if getattr(method, "__module__", "").startswith(("transformers.", "diffusers.")):
            vars(part)["num_parameters"] = ParameterCount(part)
