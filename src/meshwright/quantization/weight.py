"""A quantized weight as a tensor. It has the shape and dtype of the dense one, so no model needs to know."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from meshwright import torch_compat
from meshwright.capture.object_kinds import INTERNAL
from meshwright.errors import ShardingError
from meshwright.quantization.packed import Packed
from meshwright.torch_compat import tree_leaves, tree_map_only

aten = torch.ops.aten
_PACKED, _IS_TRANSPOSED = f"{INTERNAL}_packed", f"{INTERNAL}_is_transposed"


class QuantizedWeight(Tensor):
    """Any operator that reads it gets the dense values, and one that would write to it raises."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    def __new__(cls, packed: Packed, ndim: int, dtype: torch.dtype, is_transposed: bool) -> QuantizedWeight:
        """With `is_transposed`, its last two dims are the columns and the rows of `packed`."""
        sizes = (packed.columns, packed.rows) if is_transposed else (packed.rows, packed.columns)
        shape = (packed.experts, *sizes)[-ndim:]
        made: QuantizedWeight = torch_compat.make_wrapper_subclass(
            cls, shape, dtype=dtype, device=packed.device
        )
        vars(made).update({_PACKED: packed, _IS_TRANSPOSED: is_transposed})
        return made

    @property
    def packed(self) -> Packed:
        packed: Packed = vars(self)[_PACKED]
        return packed

    @packed.setter
    def packed(self, packed: Packed) -> None:
        vars(self)[_PACKED] = packed

    @property
    def is_transposed(self) -> bool:
        return bool(vars(self)[_IS_TRANSPOSED])

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """`Module.to` assigns what it has converted."""
        if not isinstance(values, QuantizedWeight) or values.packed is not self.packed:
            raise frozen()
        torch_compat.DATA_DESCRIPTOR.__set__(self, values)

    def like(self, dtype: torch.dtype | None = None, transposes: bool = False) -> QuantizedWeight:
        """On the same memory."""
        return QuantizedWeight(self.packed, self.ndim, dtype or self.dtype, self.is_transposed != transposes)

    def to_dense(self, *args: Any, **kwargs: Any) -> Tensor:
        values = self.packed.dense(self.dtype)
        values = values.mT.contiguous() if self.is_transposed else values
        return values if self.ndim == 3 else values[0]

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise frozen()

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def numpy(self, **options: Any) -> Any:
        return (self + 0).numpy(**options)

    def tolist(self) -> Any:
        return (self + 0).tolist()

    def __setitem__(self, index: Any, values: Any) -> None:
        raise frozen()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.like()
        vars(twin).update(vars(self))
        twin.__class__ = type(self)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        facts = f"size={tuple(self.shape)}, dtype={self.dtype}, device={self.device}"
        return f"QuantizedWeight({self.packed.encoding.bits} bits, {facts})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator is aten.detach.default:
            return args[0].like()
        if operator is aten.set_.source_Tensor and args[0] is args[1]:  # as `register_parametrization` does
            return args[0]
        schema = torch_compat.schema_of(operator)
        named = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        written = [named.get(a.name) for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        if any(isinstance(each, QuantizedWeight) for each in tree_leaves(written)):
            raise frozen()
        if operator.overloadpacket in (aten.to, aten._to_copy) and isinstance(args[0], QuantizedWeight):
            like = operator(torch.empty(0, dtype=args[0].dtype, device=args[0].device), *args[1:], **kwargs)
            if like.is_floating_point() and like.device == args[0].device:
                return args[0].like(like.dtype)
        args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.to_dense, (args, kwargs))
        result = operator(*args, **kwargs)
        return _as_views(result, args[0]) if operator.is_view else result


class _View(Tensor):
    """Stands for a view of a weight. It is one of a copy, to which a write would be lost."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        is_write = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if is_write and isinstance(args[0] if args else kwargs.get("tensor"), cls):
            raise frozen()
        with torch_compat.without_subclass_overrides():
            result = function(*args, **kwargs)
            return _as_views(result, args[0]) if args and isinstance(args[0], cls) else result


def _as_views(result: Any, base: Tensor) -> Any:
    for each in tree_leaves(result):
        is_plain = type(each) is Tensor and each.layout == torch.strided
        if is_plain and each.untyped_storage() is base.untyped_storage():
            each.__class__ = _View
    return result


def frozen() -> ShardingError:
    return ShardingError(
        "A quantized weight cannot be trained, changed or moved. Train an adapter beside it (adapter=), or "
        "change the unquantized model, save it, and load that with quantize=."
    )
