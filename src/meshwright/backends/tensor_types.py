"""Which tensors a kernel may read straight from memory."""

import torch

PLAIN_TYPES: set[type] = {torch.Tensor, torch.nn.Parameter}
"""The classes of tensors whose memory holds their values, and which leave their operators to torch."""
