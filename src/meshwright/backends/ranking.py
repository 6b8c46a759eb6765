"""Ranks the scores in each row. On the CPU, NumPy's search and sort are vectorized, and torch's are not."""

import numpy as np
import torch
from torch import Tensor


def likeliest(logits: Tensor) -> Tensor:
    """The first NaN, if there is one."""
    if logits.is_cpu:
        return torch.from_numpy(logits.detach().float().numpy().argmax(-1))
    return logits.argmax(-1)


def descending(scores: Tensor) -> Tensor:
    if scores.is_cpu:
        return torch.from_numpy(np.sort(scores.numpy(), -1)).flip(-1)
    return scores.sort(-1, descending=True).values
