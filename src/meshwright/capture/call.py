"""The arguments of one call, taken apart."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from meshwright.capture.autocast import autocast_dtype
from meshwright.capture.branches import takes_same_branches
from meshwright.capture.graph import Graph
from meshwright.capture.object_kinds import INTERNAL
from meshwright.capture.pytree import LAYOUTS, Flattener
from meshwright.errors import CaptureError
from meshwright.sharding.layout import Layout, whole_shape
from meshwright.sharding.sizes import Shape


@dataclass(frozen=True)
class State:
    """Says which arguments carry state from call to call, such as a KV cache. Their tensors stay split."""

    classes: tuple[type, ...] = ()
    is_counter: Callable[[object, str], bool] | None = None
    unread: tuple[str, ...] = ()
    """Attributes of the model that `forward` does not read, so that changing them needs no new capture."""
    after_run: Callable[[Any], None] | None = None
    """Gets each object that holds state, once a program has left this rank's shards in it."""


class Arguments:
    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        state: State,
        device_type: str,
        needs_grad: bool = False,
    ) -> None:
        if not isinstance(args, list | tuple):
            raise CaptureError(
                f"args is a {type(args).__name__}. Pass the arguments as a tuple, as in args=(x,)."
            )
        flat = Flattener(state.is_counter)
        self.tree = flat.describe([list(args), dict(sorted(kwargs.items()))])
        self.tensors: list[torch.Tensor] = flat.leaves
        self.counters, self.after_run = flat.counters, state.after_run
        self.objects = flat.objects
        self.holders = {
            i: flat.spans[i] for i, each in enumerate(flat.objects) if isinstance(each, state.classes)
        }
        """Which of `objects` hold state, with the tensors and the objects inside each."""
        self.layouts: list[Layout | None] = [None] * len(self.tensors)
        """None for a whole tensor."""
        for index, (span, _) in self.holders.items():
            layouts = getattr(flat.objects[index], LAYOUTS, None)
            if span and layouts:
                if len(layouts) != len(span):
                    name = type(flat.objects[index]).__name__
                    raise CaptureError(
                        f"Tensors were added to or removed from a split {name}. Start a new one."
                    )
                self.layouts[span.start : span.stop] = layouts
        names = (name for each in self.tensors for name in each.__dict__ if not name.startswith(INTERNAL))
        self.attributes = tuple(sorted(set(names)))
        """Those that the caller has put on the tensors."""
        self.needs_grad = needs_grad
        """Whether autograd records the call."""
        self.is_grad_enabled = torch.is_grad_enabled()
        self.mode = 0
        """A digest of which parts of the model are in training mode, and which parameters are frozen."""
        self.autocast = autocast_dtype(device_type)
        self._on_host: dict[int, torch.Tensor] = {}

    def kind(self) -> Hashable:
        """Calls of one kind differ at most in their sizes and their tensors' values."""
        tensors = tuple([(tensor.dtype, tensor.ndim) for tensor in self.tensors])
        gradients = (
            self.needs_grad,
            *(index for index, each in enumerate(self.tensors) if each.requires_grad),
        )
        context = (self.autocast, torch.get_default_dtype(), gradients, self.mode, self.attributes)
        return (self.tree, tensors, tuple(self.layouts), context)

    def is_state(self, index: int) -> bool:
        return any(index in objects for _, objects in self.holders.values())

    def sizes_for(self, graph: Graph) -> dict[int, int] | None:
        """The value of each symbol of a graph of this kind of call, or None if it does not serve this one."""
        if graph.grad_mode not in (None, self.is_grad_enabled):
            return None
        sizes = graph.sizes_in(self.whole_shapes(), self.counters)
        serves = sizes is not None and takes_same_branches(graph, self.tensors, sizes, self._on_host)
        return sizes if serves else None

    def whole_shapes(self) -> list[Shape]:
        return [
            whole_shape(tuple(t.shape), layout or ())
            for t, layout in zip(self.tensors, self.layouts, strict=True)
        ]


def batched(tensors: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, bool]]:
    """Each tensor, and whether it has as many rows as the first one that has any dims."""
    rows = next((tensor.shape[:1] for tensor in tensors if tensor.ndim), None)
    return [(tensor, tensor.shape[:1] == rows) for tensor in tensors]
