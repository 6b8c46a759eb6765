"""Parameters that are read from their files only if something asks for their values.

Other libraries can then build on a model, as PEFT and trainers do, before each rank reads its shards.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import INTERNAL
from meshwright.quantization.layers import QUANTIZATION
from meshwright.torch_compat import tree_leaves
from meshwright.weights.names import named_weights
from meshwright.weights.sources import FromRankZero, Source

_SOURCE, _ORIGIN = f"{INTERNAL}_source", f"{INTERNAL}_origin"
_FACTS = """size dim ndimension numel nelement __len__ element_size is_complex is_floating_point is_inference
    requires_grad_ __hash__"""
_WITHOUT_VALUES = frozenset(_FACTS.split())
_VIEWS = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
"""The attributes that have values."""
_CPU = torch.device("cpu")


class LazyParameter(torch.nn.Parameter):
    """It takes one element of the CPU's memory. The first use of its values makes it an ordinary one."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attribute = function.__name__ in ("__get__", "__set__")
        name, kwargs = function.__self__.__name__ if is_attribute else function.__name__, kwargs or {}
        needs_values = name in _VIEWS if is_attribute else name not in _WITHOUT_VALUES
        with torch_compat.without_subclass_overrides():
            if name == "detach":  # as `state_dict` does, which is often asked only for names and shapes
                alias = lazy_like(args[0], vars(args[0])[_SOURCE])
                alias.requires_grad = False
                vars(alias).setdefault(_ORIGIN, args[0])
                return alias
            if needs_values and not _changes_nothing(name, args, kwargs):
                for each in tree_leaves((args, kwargs)):
                    if isinstance(each, LazyParameter):
                        each._load()
            return function(*args, **kwargs)

    def _load(self) -> None:
        source, origin = vars(self).pop(_SOURCE), vars(self).pop(_ORIGIN, None)
        if vars(self).pop(QUANTIZATION, None) and origin is None and not self.requires_grad:
            warnings.warn(
                "A quantized weight was read or converted before the model was split, so it is held "
                "dequantized. Choose its dtype with dtype=, and call the model before you read its weights.",
                stacklevel=3,
            )
        if origin is not None and source_of(origin) is source:
            origin._load()
        is_alias = type(origin) is torch.nn.Parameter and origin.shape == self.shape and origin.is_cpu
        with torch.inference_mode(mode=False):
            self.data = origin.data if is_alias else source.load({}, _CPU, self.dtype)
        self.__class__ = torch.nn.Parameter if origin is None else torch.Tensor  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        twin = lazy_like(self, vars(self)[_SOURCE])
        vars(twin).pop(_ORIGIN, None)
        return twin


def lazy_like(parameter: torch.Tensor, source: Source) -> torch.nn.Parameter:
    blank = torch.zeros((), dtype=parameter.dtype, device=_CPU).expand(parameter.shape)
    lazy: torch.nn.Parameter = torch_compat.make_subclass(LazyParameter, blank, parameter.requires_grad)
    vars(lazy).update(vars(parameter), **{_SOURCE: source})
    return lazy


def source_of(tensor: torch.Tensor) -> Source | None:
    """None once it has its values."""
    source: Source | None = vars(tensor).get(_SOURCE)
    return source


def fill_lazily(module: torch.nn.Module, sources: Mapping[str, Source]) -> None:
    """Each weight stays the object that it was. Buffers, and what no file holds, get their values at once."""
    for name, weight in named_weights(module).items():
        if (source := sources.get(name)) is None:
            continue
        if isinstance(source, FromRankZero):
            become(weight, source.make().detach().to(weight.dtype))
        elif isinstance(weight, torch.nn.Parameter):
            become(weight, lazy_like(weight, source))
        else:
            become(weight, source.load({}, _CPU, weight.dtype))


def become(weight: torch.Tensor, values: torch.Tensor) -> None:
    """Gives this very object other contents, of any shape and on any device."""
    is_parameter, source = isinstance(weight, torch.nn.Parameter), source_of(values)
    new = torch.nn.Parameter(values, weight.requires_grad) if is_parameter and not source else values
    torch_compat.swap_contents(weight, new)
    if source:
        weight.__class__, vars(weight)[_SOURCE] = LazyParameter, source
    elif vars(weight).pop(_SOURCE, None):
        weight.__class__ = torch.nn.Parameter


def _changes_nothing(name: str, args: Any, kwargs: Any) -> bool:
    """`Module.to` converts every parameter, and assigns the result, even where that is the parameter."""
    if name in ("to", "cpu", "float", "half", "bfloat16") and not any(
        isinstance(each, torch.Tensor) for each in args[1:]
    ):
        probe = torch.empty(0, dtype=args[0].dtype, device=_CPU)
        return getattr(probe, name)(*args[1:], **kwargs) is probe
    return name in ("data", "_has_compatible_shallow_copy_type") and len(args) == 2 and args[0] is args[1]
