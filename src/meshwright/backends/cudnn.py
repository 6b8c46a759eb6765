"""Keeps attention off cuDNN, which torch prefers on Hopper, but which plans again for each new shape."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    flags: Any = torch.backends.cuda
    if not (flags.cudnn_sdp_enabled() and flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled()):
        yield  # the user has chosen
        return
    flags.enable_cudnn_sdp(enabled=False)
    try:
        yield
    finally:
        flags.enable_cudnn_sdp(enabled=True)
