"""The whole weights that modules use while they run as written. Each is gathered when it is first needed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import INTERNAL, SHARD
from meshwright.errors import ShardingError
from meshwright.torch_compat import tree_map_only
from meshwright.weights.shard import Shard, shard_in
from meshwright.weights.sources import select

_HELD = f"{INTERNAL}_held"
_ABOUT_SHAPE = frozenset(
    {"shape", "size", "numel", "nelement", "__len__", "nbytes", "stride", "is_contiguous"}
)
_ON_THE_SHARD = frozenset(
    {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook", "grad_fn"}
)
_current: ContextVar[GatheredWeights | None] = ContextVar("wholes", default=None)
_plain = torch_compat.without_subclass_overrides


def current_gathered() -> GatheredWeights | None:
    """None unless this thread is in the Python of a module that runs as written."""
    return _current.get()


@contextlib.contextmanager
def using(wholes: GatheredWeights | None) -> Iterator[None]:
    token = _current.set(wholes)
    try:
        yield
    finally:
        _current.reset(token)


@dataclass
class _Held:
    shard: torch.Tensor
    whole: torch.Tensor
    version: int
    is_exposed: bool = False
    """It may have been written in a way that leaves no trace in its version, as batch norm's are."""


class _WholeWeight(torch.Tensor):
    """Has the gradient of the weight that it was gathered from, and notes who takes its `data`."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    @property
    def data(self) -> torch.Tensor:
        vars(self)[_HELD].is_exposed = True
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.data.copy_(values)

    @property
    def grad(self) -> torch.Tensor | None:
        gradient: torch.Tensor | None = vars(self)[_HELD].shard.grad
        return gradient

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        vars(self)[_HELD].shard.grad = gradient

    def register_hook(self, hook: Callable[[torch.Tensor], Any]) -> Any:
        return vars(self)[_HELD].shard.register_hook(hook)


class GatheredWeights:
    def __init__(self) -> None:
        self.running: list[torch.nn.Module] = []
        """The modules that run as written, outermost first."""
        self._held: dict[int, _Held] = {}

    @contextlib.contextmanager
    def around(self, module: torch.nn.Module) -> Iterator[None]:
        """What the module has gathered is written back, and let go, when it returns."""
        before = set(self._held)
        self.running.append(module)
        try:
            with using(self):
                yield
        finally:
            self.running.pop()
            self.write_back()
            for key in self._held.keys() - before:
                held = self._held.pop(key)
                del vars(held.whole)[_HELD]
                held.whole.__class__ = torch.Tensor

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank runs the same Python, so all get here together."""
        if (shard := shard_in(tensor)) is None:
            return tensor
        if id(tensor) not in self._held:
            _require_gatherable(tensor, shard)
            is_buffer = not isinstance(tensor, torch.nn.Parameter)
            with using(None), torch.inference_mode(mode=False), torch.enable_grad():
                whole = shard.gather(tensor)
            held = self._held[id(tensor)] = _Held(tensor, whole, torch_compat.version_of(whole), is_buffer)
            vars(whole).update(
                {name: each for name, each in vars(tensor).items() if name != SHARD}, **{_HELD: held}
            )
            whole.__class__ = _WholeWeight
        return self._held[id(tensor)].whole

    def call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """A function that is given shards."""
        shard = shard_in(args[0]) if args else None
        if shard and shard.derived_cuts is None and name in _ABOUT_SHAPE:
            return function(torch.empty(shard.shape, dtype=args[0].dtype, device="meta"), *args[1:], **kwargs)
        if name == "__set__":
            name = function.__self__.__name__
            function = lambda tensor, value: setattr(tensor, name, value)  # noqa: E731
        elif function.__name__ == "__get__":
            function = lambda tensor: getattr(tensor, name)  # noqa: E731
        if name == "register_hook" and shard:
            args = (args[0], _on_whole_gradient(args[1] if args[1:] else kwargs.pop("hook"), shard))
        if name in _ON_THE_SHARD or name == "requires_grad":
            with _plain():
                return function(*args, **kwargs)
        if function in (torch.autograd.grad, torch.autograd.backward):
            with using(None):  # the gradients of shards are shards, which stand for the whole in their turn
                return function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, self.of, (args, kwargs))
        with _plain():
            return function(*args, **kwargs)

    def write_back(self) -> None:
        with using(None), _plain(), torch.no_grad():
            for held in self._held.values():
                if held.is_exposed or torch_compat.version_of(held.whole) != held.version:
                    held.shard.data.copy_(select(held.whole, vars(held.shard)[SHARD].selection))
                    held.version = torch_compat.version_of(held.whole)

    def refresh(self, written: Collection[str]) -> None:
        """After a program has written to the shards of these weights."""
        with using(None), _plain(), torch.no_grad():
            for held in self._held.values():
                if (shard := vars(held.shard)[SHARD]).name in written:
                    torch.Tensor.data.__get__(held.whole).copy_(shard.gather(held.shard))  # type: ignore[attr-defined]


def _on_whole_gradient(hook: Callable[[torch.Tensor], Any], shard: Shard) -> Callable[[torch.Tensor], Any]:
    def call(gradient: torch.Tensor) -> torch.Tensor | None:
        result = hook(shard.gather(gradient))
        return None if result is None else select(result, shard.selection)

    return call


def _require_gatherable(tensor: torch.Tensor, shard: Shard) -> None:
    if shard.derived_cuts is not None:
        raise ShardingError(
            f"forward uses a tensor that was computed from this rank's shard of {shard.name}. Compute it "
            "from meshwright.whole of the weight."
        )
    if (
        tensor.requires_grad
        and not torch_compat.is_forward_ad_enabled()
        and not torch.is_inference_mode_enabled()
    ):
        raise ShardingError(
            f"A torch.autograd.Function is given this rank's shard of {shard.name}. Pass it "
            "meshwright.whole of the weight, which changes nothing on one device."
        )
