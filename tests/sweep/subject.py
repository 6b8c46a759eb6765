"""A model with its example calls, and what the unsplit model gives for them."""

import copy
import dataclasses
import random
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

NEW_TOKENS = 3
MASKED = 1e8
"""An output of this magnitude stands for a masked score."""


class NotBuilt(Exception):
    """The unsplit model could not be made, or did not run, so there is nothing to compare with."""


@dataclass
class Subject:
    model: torch.nn.Module
    example: dict
    """The arguments that the model is split with."""
    second: dict
    """Those of another shape, on which it is compared."""
    prompt: dict | None = None
    """The arguments of `generate`."""
    gaps: list[str] = field(default_factory=list)
    """What the model can do and these calls do not try."""


def checked_subject(make, example, second):
    """For a model that does not generate."""
    try:
        model = randomized(make())
        forward(model, example)
        outputs = backward(copy.deepcopy(model), second)
    except Exception as error:
        raise NotBuilt(described(error)) from error
    if not outputs or any(each.isnan().any() for each in outputs.values()):
        raise NotBuilt("it gives no numbers")
    return Subject(model, example, second)


def described(error):
    last = traceback.extract_tb(error.__traceback__)[-1:]
    where = "".join(f" ({Path(each.filename).name}:{each.lineno})" for each in last)
    return f"{type(error).__name__}{where}: {' '.join(str(error).split())[:500]}"


def randomized(model):
    """Fresh models have zero biases, unit norms and closed gates, behind which a fault would not show."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for each in model.float().parameters():
            if each.is_floating_point() and each.numel():
                each.nan_to_num_(0, 0, 0).masked_fill_(each.abs() > 1e4, 0)  # some are never initialised
                fan_in = each.numel() // each.shape[0] if each.ndim > 1 else 1
                scale = fan_in**-0.5 if each.ndim > 3 else min(0.1, 0.5 * fan_in**-0.5)
                if each.ndim > 3 and each.std() > scale / 2:  # more would make a deep network explode
                    continue
                each += scale * torch.randn(each.shape, generator=generator)
        for each in model.modules():
            if isinstance(each, torch.nn.BatchNorm2d) and each.affine:  # some start near zero
                each.weight.normal_(1, 0.1, generator=generator)
        for name, each in model.named_buffers():
            if name.endswith(("codebook.embed", "codebook.embed_sum")):  # all zero until it is trained
                each.normal_(std=0.1, generator=generator)
    return model.eval()


def tensors_in(result, path=""):
    """By their paths in the result."""
    if isinstance(result, torch.Tensor):
        return {path or "result": result}
    if isinstance(result, Mapping):
        items = result.items()
    elif dataclasses.is_dataclass(result):
        items = vars(result).items()
    else:
        items = enumerate(result) if isinstance(result, list | tuple) else ()
    parts = (tensors_in(item, f"{path}.{key}".lstrip(".")) for key, item in items)
    return {name: tensor for part in parts for name, tensor in part.items()}


def forward(model, arguments):
    with torch.no_grad():
        return tensors_in(_call(model, arguments))


def backward(model, arguments):
    """The outputs. The parameters get the gradients of a random weighting of all of them."""
    outputs, terms = tensors_in(_call(model, arguments)), []
    for output in outputs.values():
        if output.requires_grad and output.is_floating_point():
            weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            terms.append((torch.where(output.abs() < MASKED, output, 0) * weights).sum())
    if terms:
        sum(terms).backward()
    return {name: each.detach() for name, each in outputs.items()}


def generate(model, prompt):
    with torch.no_grad():
        return tensors_in(_call(model.generate, prompt))


def _call(function, arguments):
    torch.manual_seed(2)
    random.seed(2)
    np.random.seed(2)
    return function(**copy.deepcopy(arguments))
