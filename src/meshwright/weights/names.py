"""The weights of a module are its parameters and its buffers."""

import torch


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, then buffers. A tied tensor appears once, under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
