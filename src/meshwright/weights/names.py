"""The weights of a module are its parameters and its buffers."""

import torch

from meshwright.quantization.layers import quantization_of


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, then buffers. A tied tensor appears once, under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def changeable_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Without the quantized ones, which stay as they were loaded."""
    return {name: each for name, each in named_weights(module).items() if not quantization_of(each)}
