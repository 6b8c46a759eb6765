"""Finds out whether the ranks passed the same inputs, without making the device wait for the answer."""

from __future__ import annotations

import zlib

import torch
from torch.autograd import forward_ad

from meshwright import torch_compat
from meshwright.backends.transfers import Transfers
from meshwright.capture.call import Arguments
from meshwright.capture.graph import bytes_of
from meshwright.errors import ShardingError

_SAMPLED_ELEMENTS = 1 << 16


def refuse_transforms(call: Arguments, ranks: int) -> None:
    """Collectives have no rule for either, and a program without autograd would drop the tangents."""
    if ranks > 1 and (torch.jit.is_tracing() or torch.compiler.is_exporting()):
        raise ShardingError(
            "A split model cannot be traced or exported: each rank holds only shards. Load "
            "meshwright.full_state_dict(model) into an unsplit model, and export that."
        )
    has_tangents = torch_compat.is_in_dual_level() and any(
        forward_ad.unpack_dual(each).tangent is not None for each in call.tensors
    )
    if has_tangents or (ranks > 1 and torch_compat.is_in_func_transform()):
        raise ShardingError(
            "A split model cannot be called under vmap, jvp or another of torch.func's transforms. Put the "
            "examples into the batch, and take gradients with backward() or torch.autograd.grad."
        )


class InputDigest:
    """Covers every shape, and the values of whole tensors: all of a small one, a spread of a large one."""

    def __init__(self, call: Arguments, transfers: Transfers) -> None:
        self.of_shapes = zlib.crc32(repr((call.kind(), call.whole_shapes(), call.counters)).encode())
        flat = [
            each.detach().reshape(-1)
            for each, layout in zip(call.tensors, call.layouts, strict=True)
            if layout is None
        ]
        samples = [each[:: len(each) // _SAMPLED_ELEMENTS | 1] for each in flat]
        self._on_host = [zlib.crc32(bytes_of(each)) if each.is_cpu else None for each in samples]
        self._arrivals = [transfers.to_host(each) for each in samples if not each.is_cpu]
        self.is_complete = not self._arrivals
        self.of_places = zlib.crc32(bytes(each is None for each in self._on_host))
        """Which tensors are on the host. Only where that is equal can `of_host_values` be compared."""
        self.of_host_values = zlib.crc32(repr(self._on_host).encode())

    def of_all_values(self) -> int:
        """Waits for the work that the device had been given before this call, and for no later work."""
        arrived = (zlib.crc32(bytes_of(wait())) for wait in self._arrivals)
        return zlib.crc32(repr([next(arrived) if each is None else each for each in self._on_host]).encode())
