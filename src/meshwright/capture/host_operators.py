"""Work that a model on an accelerator does on the CPU.

A rank keeps every tensor on its device, where collectives reach it, and most operators give the same there.
Two kinds do not, and go to the host and back: a random one draws from the CPU's generator, and a custom one
may have no other kernel.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.fake_operators import CPU
from meshwright.capture.operators import as_list, is_dropout, is_random
from meshwright.sharding.op import from_name, name_of, resolve
from meshwright.torch_compat import TorchDispatchMode

_SIGNATURE = "(str target, str arguments, Tensor[] tensors, SymInt[] sizes, Device device) -> Tensor[]"
_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")
_LIBRARY.define(f"on_host{_SIGNATURE}")
_LIBRARY.define(f"draw_on_host{_SIGNATURE}", tags=(torch.Tag.nondeterministic_seeded,))


def _call(
    target: str, arguments: str, tensors: list[torch.Tensor], sizes: list[int], device: torch.device
) -> list[torch.Tensor]:
    """In `arguments`, what JSON lacks is written `{kind: name or position}`."""

    def decoded(entry: dict[str, Any]) -> Any:
        match entry:
            case {"tensor": index}:
                return tensors[index].to(CPU, copy=True)
            case {"size": index}:
                return sizes[index]
            case {"constant": name}:
                return from_name(name)
        return CPU

    named = dict(json.loads(arguments, object_hook=decoded))
    return [each.to(device) for each in as_list(resolve(target)(**named))]


_LIBRARY.impl("on_host", _call, "CompositeImplicitAutograd")
_LIBRARY.impl("draw_on_host", _call, "CompositeImplicitAutograd")


class HostWork(TorchDispatchMode):
    def __init__(self, splits_dropout: bool) -> None:
        """With `splits_dropout`, masks come from a seed of each call and are no generator's stream."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._splits_dropout, self._on_host = splits_dropout, False

    @contextlib.contextmanager
    def during_call(self, on_host: bool) -> Iterator[None]:
        self._on_host = on_host
        try:
            yield
        finally:
            self._on_host = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._on_host:
            return operator(*args, **kwargs)
        schema = torch_compat.schema_of(operator)
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        draws = is_random(operator, named) and not (self._splits_dropout and is_dropout(operator))
        is_custom = operator.namespace not in ("aten", "prim") and not schema.is_mutable
        gives_tensors = all(str(each.type) == "Tensor" for each in schema.returns)
        if not ((draws or is_custom) and gives_tensors and (encoded := _encoded(named))):
            return operator(*args, **kwargs)
        wrapper = torch.ops.meshwright.draw_on_host if draws else torch.ops.meshwright.on_host
        results = wrapper.default(str(operator), *encoded, CPU)
        if schema.is_mutable:
            return torch.ops.aten.copy_.default(named.get("out", named.get("self")), results[0])
        return results[0] if len(results) == 1 else tuple(results)


def _encoded(named: dict[str, Any]) -> tuple[str, list[torch.Tensor], list[Any]] | None:
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []

    def encoded(arg: Any) -> dict[str, Any]:
        if isinstance(arg, torch.Tensor):
            tensors.append(arg)
            return {"tensor": len(tensors) - 1}
        if isinstance(arg, torch.SymInt):
            sizes.append(arg)
            return {"size": len(sizes) - 1}
        if isinstance(arg, torch.dtype | torch.layout | torch.memory_format):
            return {"constant": name_of(arg)}
        if isinstance(arg, torch.device):
            return {"device": "cpu"}
        raise TypeError

    try:
        return json.dumps(list(named.items()), default=encoded), tensors, sizes
    except TypeError:
        return None
