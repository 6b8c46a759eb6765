"""The sizes with which a kind of device serves best."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class ServingDefaults:
    page_size: int
    step_tokens: int
    running: int
    memory_share: float
    """Of the free memory, for the KV cache."""
    runs_ahead: bool
    """Whether a step is launched before the previous one's tokens have reached the host."""


# Its memory is every other program's too, and a longer step would be no faster for each token.
_CPU = ServingDefaults(page_size=32, step_tokens=256, running=64, memory_share=0.1, runs_ahead=False)
# Ascend's kernels want pages of a multiple of 128 tokens.
_ACCELERATOR = ServingDefaults(
    page_size=128, step_tokens=2048, running=256, memory_share=0.9, runs_ahead=True
)


def serving_defaults(device: torch.device) -> ServingDefaults:
    return _CPU if device.type == "cpu" else _ACCELERATOR
