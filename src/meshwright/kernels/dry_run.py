"""Finds out which programs a job would run, by letting it run with programs that compute nothing."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from meshwright.backends.inductor.dataflow import without_annotations
from meshwright.backends.inductor.program import substituting
from meshwright.kernels.prebuild import USUAL_SIZE
from meshwright.kernels.programs import RankProgram
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Value, from_name
from meshwright.sharding.sizes import Sizes, evaluate


def recording_programs(rank: int, calls: list[RankProgram]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, this thread's compiled programs note each call in `calls`, and return zeros."""

    def substitute(graph: RankGraph) -> Callable[[Sequence[torch.Tensor], Sizes], list[Any]]:
        def run(inputs: Sequence[torch.Tensor], sizes: Sizes) -> list[Any]:
            calls.append(RankProgram(rank, without_annotations(graph), dict(sizes)))
            known = defaultdict(lambda: USUAL_SIZE, sizes)
            return [
                torch.zeros([evaluate(size, known) for size in output.shape], dtype=from_name(output.dtype))
                if isinstance(output, Value)
                else evaluate(output, known)
                for output in graph.outputs
            ]

        return run

    return substituting(substitute)
