"""Converts a rank's weights to FRACTAL_NZ on its device."""

from __future__ import annotations

import importlib
from collections.abc import MutableMapping

import torch

from meshwright.backends.inductor.dataflow import unnested
from meshwright.lowering.rank_graph import RankGraph
from meshwright.planning.ascend_nz import kept_as_nz

_DEVICE_TYPE, _NZ_ID = "npu", 29


def keep_as_nz(graph: RankGraph, shards: MutableMapping[str, torch.Tensor]) -> None:
    """Replaces them one at a time. torch_npu keeps their logical shapes; other devices are left alone."""
    for name in sorted(kept_as_nz(unnested(graph.ops), shards)):
        if shards[name].device.type == _DEVICE_TYPE and shards[name].numel():
            torch_npu = importlib.import_module("torch_npu")
            torch_npu.npu.config.allow_internal_format = True  # off by default from the A2 on
            shards[name] = torch_npu.npu_format_cast(shards[name], _NZ_ID)
