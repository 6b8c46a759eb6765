"""Branches on the values of whole-number inputs, such as "is any position past the context?".

Capture takes the branch that the example takes. The graph then serves only calls that take it too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import torch

from meshwright.capture.graph import Branch, Graph
from meshwright.sharding.op import DEVICE, Complex, Constant, Items, Op, Value, from_name, resolve
from meshwright.sharding.sizes import Sizes, Symbol, evaluate

_MOST_VERDICTS = 1024


def takes_same_branches(
    graph: Graph, inputs: Sequence[torch.Tensor], sizes: Sizes, on_host: dict[int, torch.Tensor] | None = None
) -> bool:
    """`on_host` keeps the inputs that were read from a device, by position, for the next graph to try."""
    if not graph.branches:
        return True
    read = [index for index, value in enumerate(graph.inputs) if value.name in graph.branched_on]
    key = tuple(sizes.items())
    if not read and key in graph.verdicts:
        return graph.verdicts[key]
    values = {
        each.value.name: each.tensor() for each in graph.literals if each.value.name in graph.branched_on
    }
    on_host = {} if on_host is None else on_host
    unread = [index for index in read if not inputs[index].is_cpu and index not in on_host]
    on_host.update(zip(unread, _copied_to_host([inputs[index] for index in unread]), strict=True))
    values |= {graph.inputs[index].name: on_host.get(index, inputs[index]) for index in read}
    known = dict(sizes)
    # A later condition may only be computable where the earlier ones hold.
    verdict = all(_truth(each.ops, each.condition, values, known) == each.taken for each in graph.branches)
    if not read and len(graph.verdicts) < _MOST_VERDICTS:
        graph.verdicts[key] = verdict
    return verdict


def _copied_to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """In one transfer, since each makes the host wait for the device."""
    if len(tensors) < 2 or len({each.device for each in tensors}) > 1:
        return [each.cpu() for each in tensors]
    joined = torch.cat([each.reshape(-1).long() for each in tensors]).cpu()
    parts = joined.split_with_sizes([each.numel() for each in tensors])
    return [part.to(each.dtype).view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def distinct_branches(branches: Sequence[Branch]) -> tuple[Branch, ...]:
    """A model that makes a mask for each kind of layer asks the same question each time."""
    distinct: dict[bytes, Branch] = {}
    for branch in branches:
        results = (value for op in branch.ops for value in op.results)
        numbered = {value: Value(f"#{index}", (), "") for index, value in enumerate(results)}

        def renamed(value: Value, numbered: Mapping[Value, Value] = numbered) -> Value:
            return numbered.get(value, value)

        form = [(op.target, op.map_inputs(renamed).args) for op in branch.ops], renamed(branch.condition)
        distinct.setdefault(msgspec.msgpack.encode(form), branch)
    return tuple(distinct.values())


def computed(
    ops: Sequence[Op], value: Value, sources: Mapping[str, torch.Tensor], sizes: Sizes
) -> torch.Tensor:
    """Runs the few operators that lead to a value, on the CPU."""
    values, known = dict(sources), dict(sizes)
    for op in ops:
        run_op(op, values, known)
    return values[value.name]


def _truth(
    ops: Sequence[Op], condition: Value, values: dict[str, torch.Tensor], sizes: dict[int, int]
) -> bool:
    for op in ops:
        if op.gives_size or any(value.name not in values for value in op.results):
            run_op(op, values, sizes)
    return bool(values[condition.name])


def run_op(op: Op, values: dict[str, torch.Tensor], sizes: dict[int, int]) -> None:
    """Runs one whole operator on the CPU, and adds its results to `values` and `sizes`."""

    def real(arg: Any) -> Any:
        if isinstance(arg, Value):
            return values[arg.name].cpu()
        if isinstance(arg, Items):
            return [real(item) for item in arg.items]
        if isinstance(arg, Constant):
            return torch.device("cpu") if arg == DEVICE else from_name(arg.name)
        return complex(arg.real, arg.imag) if isinstance(arg, Complex) else evaluate(arg, sizes)

    result = resolve(op.target)(**{name: real(arg) for name, arg in op.args.items()})
    results = result if isinstance(result, list | tuple) else [result]
    values.update(
        (each.name, tensor)
        for each, tensor in zip(op.outputs, results, strict=False)
        if isinstance(each, Value)
    )
    sizes.update(
        (each.number, size)
        for each, size in zip(op.outputs, results, strict=False)
        if isinstance(each, Symbol)
    )
    sizes.update((symbol.number, results[output].shape[dim]) for symbol, output, dim in op.binds)
