"""The weights that the private format mode keeps as FRACTAL_NZ on the device."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Collection, MutableMapping

import torch

from meshwright.devices.ascend.formats import NZ_DTYPES
from meshwright.kernels.ascend.products import FACTORS
from meshwright.kernels.flow import unnested, without_marks
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Value

_NZ_ID = 29


def nz_weights(graph: RankGraph, parameters: Collection[str]) -> set[str]:
    """Matrices that only ever multiply. Any other use would convert them back on each call."""
    factors, others = set[str](), set[str]()
    for op in without_marks(dataclasses.replace(graph, ops=list(unnested(graph.ops)))).ops:
        right = FACTORS.get(op.kind, ("", ""))[1]
        weight = op.args.get(right)
        if isinstance(weight, Value) and weight.ndim == 2 and weight.dtype in NZ_DTYPES:
            factors.add(weight.name)
            op = op.with_args(**{right: None})
        others.update(value.name for value in op.inputs)
    return (factors - others) & set(parameters)


def keep_as_nz(graph: RankGraph, shards: MutableMapping[str, torch.Tensor]) -> None:
    """Replaces them one at a time. torch_npu keeps their logical shapes; other devices are left alone."""
    for name in sorted(nz_weights(graph, shards)):
        if shards[name].device.type == "npu" and shards[name].numel():
            torch_npu = importlib.import_module("torch_npu")
            torch_npu.npu.config.allow_internal_format = True  # off by default from the A2 on
            shards[name] = torch_npu.npu_format_cast(shards[name], _NZ_ID)
