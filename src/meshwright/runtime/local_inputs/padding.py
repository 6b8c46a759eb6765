"""Local batches of unequal length are padded at the end, and that must not change the result.

Labels get the loss's `ignore_index` and all else zeros, which also masks the new positions. Whether a model
ignores those cannot be read from its graph, so it is tried: on one rank's rows, with and without the padding.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from meshwright.capture.graph import Graph
from meshwright.capture.pytree import Flattener
from meshwright.errors import ShardingError
from meshwright.runtime.engine import Engine
from meshwright.runtime.local_inputs.batch import LocalBatch

_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 1e-4}


def padded_share(batch: LocalBatch, index: int) -> float:
    """Of the tensor that has the most padding, in one part of the batch."""
    shares = (
        1 - math.prod(shapes[index][1:]) / max(math.prod(batch.largest(leaf)), 1)
        for leaf, shapes in batch.shapes.items()
        if shapes[index][0] and shapes[index][1:] != batch.largest(leaf)
    )
    return max(shares, default=0.0)


def pad_labels(batch: LocalBatch, graph: Graph) -> None:
    for leaf, ignored in graph.labels.items():
        for index, shape in enumerate(batch.shapes.get(leaf, ())):
            for dim, size in list(enumerate(shape))[1:] if shape[0] else ():
                own = batch.tensors[leaf][batch.rows_of(index)]
                own.narrow(dim, size, own.shape[dim] - size).fill_(ignored)


def require_harmless(batch: LocalBatch, index: int, graph: Graph, engine: Engine, part: str) -> None:
    """Gradients are compared too: an untrained model's loss is about the same whatever it is given."""
    if graph.batch_norm or any(value.name in graph.written for value in graph.buffers):
        raise _changes_result(batch)
    padded = [tensor.detach() for tensor in batch.tensors]
    plain = list(padded)
    for leaf, shapes in batch.shapes.items():
        padded[leaf] = padded[leaf][batch.rows_of(index)]
        plain[leaf] = padded[leaf][tuple(map(slice, shapes[index]))].contiguous()
    with torch.autocast(engine.world.device.type, enabled=False), _in_eval_mode(engine.planner.module):
        expected, expected_norms = _outcome(engine, engine(*batch.call(plain), part), None)
        actual, norms = _outcome(engine, engine(*batch.call(padded), part), expected)
    assert engine.latest is not None
    limit = max(_TOLERANCES.get(value.dtype, 1e-9) for op in engine.latest.graph.ops for value in op.results)
    pairs = [(a, b) for a, b in zip(actual, expected, strict=False) if a.shape == b.shape and b.numel()]
    differs = any(
        not torch.allclose(a, b, 0, limit * float(b.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
        for a, b in (*pairs, (norms, expected_norms))
    )
    if any(flag for (flag,) in engine.world.numbers(differs)):
        raise _changes_result(batch)


def _outcome(engine: Engine, result: object, plain: list[Tensor] | None) -> tuple[list[Tensor], Tensor]:
    """The outputs, cut to the sizes of the `plain` ones, and the norm of the gradient of each shard."""
    flat = Flattener()
    flat.describe(result)
    outputs = [
        each[tuple(map(slice, like.shape))] if each.shape[:1] == like.shape[:1] else each
        for each, like in zip(flat.leaves, plain or flat.leaves, strict=False)
    ]
    learning = [each for each in outputs if each.requires_grad]
    losses = [each for each in learning if not each.ndim] or [each.abs().square().sum() for each in learning]
    parameters = [each for each in engine.planner.module.parameters() if each.requires_grad]
    gradients = torch.autograd.grad(losses, parameters, allow_unused=True) if losses and parameters else ()
    norms = [0.0 if each is None else float(each.to_dense().cpu().double().norm()) for each in gradients]
    values = [each.detach().cpu().double() for each in outputs]
    return values, torch.tensor([0.0, *norms], dtype=torch.float64, device="cpu")


def _changes_result(batch: LocalBatch) -> ShardingError:
    shapes = next(each for each in batch.shapes.values() if len({tuple(shape[1:]) for shape in each}) > 1)
    return ShardingError(
        f"The ranks' batches have the shapes {shapes}, and padding them to one length would change this "
        "model's result. Pass a mask that is 0 for padding, such as attention_mask, or give all ranks one "
        "length."
    )


@contextlib.contextmanager
def _in_eval_mode(module: torch.nn.Module) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True
