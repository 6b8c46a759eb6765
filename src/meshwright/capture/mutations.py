"""Writes in place. Each is either removed, or marked together with every alias of its memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from meshwright import torch_compat
from meshwright.capture.recorder import Call, Tensor
from meshwright.sharding.op import Op, operator_name, overload_name

aten = torch.ops.aten

_CONTIGUOUS = {"memory_format": torch.contiguous_format}
_KEEPS_DTYPE = {
    "copy_",
    "fill_",
    "masked_fill_",
    "index_put_",
    "index_add_",
    "index_copy_",
    "scatter_",
    "scatter_add_",
}


def settle_writes(
    calls: list[Call], outputs: list[Any], sources: Collection[Tensor]
) -> tuple[list[Call], set[Call]]:
    """The calls without the writes that nothing else can observe, and those of them that must be pinned."""
    last_use: dict[Tensor, int] = {}
    aliases: dict[Tensor, list[tuple[int, Tensor]]] = defaultdict(list)
    for index, call in enumerate(calls):
        last_use.update(dict.fromkeys(tensors_in(call.args.values()), index))
        for tensor in tensors_in(call.outputs):
            aliases[tensor.root].append((index, tensor))
    last_use.update(dict.fromkeys(tensors_in(outputs), len(calls)))

    shared, trains = set(), any(tensor.needs_grad for tensor in sources)
    for index, call in enumerate(calls):
        if operator_name(call.operator) == "as_strided":  # it reads memory that its argument may not cover
            shared.add(call.args["self"].root)
        for tensor in call.writes:
            observed = any(made < index < last_use.get(alias, -1) for made, alias in aliases[tensor.root])
            # The functional `copy` has no derivative.
            must_write = trains and call.operator is aten.copy_.default and _as_copy(call) is None
            if observed or must_write or tensor.root in sources or _functional(call) is None:
                shared.add(tensor.root)

    settled, has_side_effects = [], set()
    for call in calls:
        if call.writes and call.writes[0].root not in shared:
            call = _as_copy(call) or replace(call, operator=_functional(call), writes=[])
        is_view = any(tensor.base in shared for tensor in tensors_in(call.outputs))
        if call.writes or _draws_whole(call) or not call.outputs or is_view:
            has_side_effects.add(call)
        else:
            settled += _read_copy(call, shared)
        copies = [
            copy for tensor in tensors_in(call.outputs) if tensor in shared for copy in _own(call, tensor)
        ]
        has_side_effects.update(copy for copy in copies if copy.outputs[0].root in shared)
        settled += [call, *copies]
    for tensor in (*sources, *tensors_in(output for call in settled for output in call.outputs)):
        tensor.is_written = tensor.root in shared
    return settled, has_side_effects


def aliased_slots(call: Call, op: Op) -> tuple[int, ...]:
    """Where `op`, which is the pinned `call` in its final spelling, has written memory itself."""
    results = [tensor for tensor in tensors_in(call.outputs) if tensor.is_written]
    roots = {tensor.root for tensor in results} - {tensor.root for tensor in call.writes}
    viewed = (tensor for tensor in tensors_in(call.args.values()) if tensor.root in roots)
    names = {tensor.name for tensor in (*call.writes, *viewed, *results)}
    return tuple(slot for slot, value in enumerate(op.tensors) if value.name in names)


def tensors_in(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, list):
            yield from tensors_in(item)
        elif isinstance(item, Tensor):
            yield item


def _draws_whole(call: Call) -> bool:
    return call.is_random and not call.draws_by_shard


def _read_copy(call: Call, shared: Collection[Tensor]) -> list[Call]:
    """A reshape that copies the whole tensor may give a view of a shard, which a later write would change."""
    may_alias = any(each.alias_info for each in torch_compat.schema_of(call.operator).returns)
    dtypes = {tensor.dtype for tensor in tensors_in(call.outputs)}
    source = next(tensors_in(call.args.values()), None)
    if not may_alias or source is None or source.root not in shared or source.dtype not in dtypes:
        return []
    copy = replace(source, name=f"{call.outputs[0].name}:copy", base=None)
    call.args = {name: copy if arg is source else arg for name, arg in call.args.items()}
    return [_beside(call, aten.clone.default, {"self": source, **_CONTIGUOUS}, copy)]


def _own(call: Call, tensor: Tensor) -> list[Call]:
    """Lets `call` run in any way: it now gives a new tensor, which is copied in `tensor`'s memory order."""
    value = replace(tensor, name=f"{tensor.name}:value")
    call.outputs = [value if output is tensor else output for output in call.outputs]
    order = _memory_order(tensor)
    if order == sorted(order):
        return [_beside(call, aten.clone.default, {"self": value, **_CONTIGUOUS}, tensor)]
    turned = replace(value, name=f"{tensor.name}:turned", shape=tuple(tensor.shape[dim] for dim in order))
    memory = replace(turned, name=f"{tensor.name}:memory", base=tensor)
    back = [order.index(dim) for dim in range(len(order))]
    return [
        _beside(call, aten.permute.default, {"self": value, "dims": order}, turned),
        _beside(call, aten.clone.default, {"self": turned, **_CONTIGUOUS}, memory),
        _beside(call, aten.permute.default, {"self": memory, "dims": back}, tensor),
    ]


def _memory_order(tensor: Tensor) -> list[int]:
    strides = [stride if isinstance(stride, int) else stride.node.hint or 0 for stride in tensor.strides]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _beside(call: Call, operator: Any, args: dict[str, Any], result: Tensor) -> Call:
    return Call(operator, args, [result], call.module, call.line, chunk=call.chunk)


def _as_copy(call: Call) -> Call | None:
    """`copy_` reads nothing of its target, so the tensor that it fills need not be made, or be split."""
    if call.operator is not aten.copy_.default or not isinstance(source := call.args["src"], Tensor):
        return None
    target = call.args["self"]
    is_contiguous = _memory_order(target) == list(range(len(target.shape)))
    if target.needs_grad or not (is_contiguous and statically_known_true(sym_eq(source.shape, target.shape))):
        return None
    args = {"self": source, "dtype": target.dtype, **_CONTIGUOUS}
    return replace(call, operator=aten._to_copy.default, args=args, writes=[])


def _functional(call: Call) -> Any:
    """The operator that returns what `call` writes, if there is one that takes the same arguments."""
    name, overload = operator_name(call.operator), overload_name(call.operator)
    if call.operator.namespace != "aten" or not name.endswith("_") or call.writes != [call.args.get("self")]:
        return None
    operator = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if operator is None or _draws_whole(call):
        return None
    names = [
        [each.name for each in torch_compat.schema_of(side).arguments] for side in (operator, call.operator)
    ]
    # A write casts to its target's dtype, where the functional operator would promote.
    dtypes = {tensor.dtype for tensor in tensors_in(call.args.values())}
    is_comparison = name.startswith(
        ("eq", "ne_", "lt", "le_", "less", "gt", "ge_", "greater", "not_", "logical")
    )
    keeps_dtype = name in _KEEPS_DTYPE or (len(dtypes) == 1 and not is_comparison)
    return operator if names[0] == names[1] and keeps_dtype else None
