"""What `quantize=` does to each of a model's weights. That depends on the model alone."""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

import torch

from meshwright.capture.tied_weights import ties
from meshwright.errors import PlanError
from meshwright.quantization.encoding import Encoding, integers
from meshwright.quantization.layers import layers_of, quantization_of

_GROUP = 32
SCHEMES = {
    "int8": integers(8, _GROUP, torch.bfloat16, has_zeros=False),
    "int4": integers(4, _GROUP, torch.bfloat16, has_zeros=True),
}
_SMALLEST_SHARE = 0.08
"""The smallest matrices keep 8 bits, up to this share of the layers' weights. As a rule they make the keys
and values, where 4 bits do the most harm."""
_FEWEST_ROWS = 16


class Target(NamedTuple):
    encoding: Encoding
    is_transposed: bool


def targets_of(module: torch.nn.Module, quantize: str | None, trains: bool) -> dict[str, Target]:
    """By the name of the weight. A weight that is trained stays as it is."""
    if quantize is None:
        return {}
    weights = dict(module.named_parameters())
    if stored := [name for name, each in weights.items() if quantization_of(each)]:
        raise PlanError(f"{stored[0]} is quantized already, and would lose more. Leave out quantize=.")
    tied = {name for tie in ties(weights) for name in tie}
    layers = {
        name: layer
        for name, layer in layers_of(module).items()
        if layer.rows >= _FEWEST_ROWS and layer.columns >= _GROUP and name not in tied
    }
    if not layers:
        raise PlanError(
            f"{type(module).__name__} has no linear layer, experts or embedding of at least {_FEWEST_ROWS} x "
            f"{_GROUP} to quantize. Leave out quantize=."
        )
    inner = [name for name, layer in layers.items() if layer.kind in ("linear", "experts")]
    counts = sorted(Counter(weights[name].numel() for name in inner).items())
    totals = list(itertools.accumulate(size * count for size, count in counts))
    small = {
        size for (size, _), total in zip(counts, totals, strict=True) if total <= _SMALLEST_SHARE * totals[-1]
    }
    narrow = {name for name in inner if weights[name].numel() not in small}
    return {
        name: Target(SCHEMES[quantize if name in narrow else "int8"], layer.is_transposed)
        for name, layer in layers.items()
        if not (trains and weights[name].requires_grad)
    }


def stored_bits(module: torch.nn.Module, quantize: str | None, trains: bool) -> dict[str, float]:
    """For each weight that is held quantized, the bits that an element takes. One that is trained is not."""
    frozen = (pair for pair in module.named_parameters() if not (trains and pair[1].requires_grad))
    found = {name: own for name, each in frozen if (own := quantization_of(each))}
    found |= {name: target.encoding for name, target in targets_of(module, quantize, trains).items()}
    return {name: each.bits_per_weight for name, each in found.items()}


def require_trainable(module: torch.nn.Module, quantize: str | None) -> None:
    """Without an adapter, a quantized model would learn only in its norms and biases."""
    if quantize and not targets_of(module, quantize, trains=True):
        reason = "quantize= leaves the weights that are trained as they are, and all of them are"
    elif stored_bits(module, None, trains=True) and not _is_set_up(module):
        reason = "The model is quantized, and quantized weights cannot be trained"
    else:
        return
    raise PlanError(
        f"{reason}. Train an adapter beside them: pass adapter=peft.LoraConfig(...), or --adapter."
    )


def _is_set_up(module: torch.nn.Module) -> bool:
    """Whether it has an adapter, or the user has chosen what to train by freezing more."""
    has_adapter = any(hasattr(part, "adapter_layer_names") for part in module.modules())
    others = (each for each in module.parameters() if not quantization_of(each))
    return has_adapter or not all(each.requires_grad for each in others)
