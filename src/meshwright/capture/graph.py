"""A captured call, as plain data."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import msgspec
import torch

from meshwright.sharding.annotation import Annotation
from meshwright.sharding.mesh import Axes
from meshwright.sharding.op import Op, Value, from_name, name_of
from meshwright.sharding.rules.losses import CLASS_LOSSES
from meshwright.sharding.sizes import Expr, Shape, Symbol, evaluate

_KEEP_VALUES = (
    "reshape permute slice pad constant_pad_nd cat to _to_copy contiguous clone roll masked_fill alias"
)


class Literal(msgspec.Struct, frozen=True, array_like=True):
    """A tensor that is neither an argument nor a weight, such as the result of `torch.tensor([1, 2])`."""

    value: Value
    data: bytes

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor) -> Literal:
        return cls(Value(name, tuple(tensor.shape), name_of(tensor.dtype)), bytes_of(tensor).tobytes())

    def tensor(self) -> torch.Tensor:
        shape: Any = self.value.shape
        dtype = from_name(self.value.dtype)
        if not self.data:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(bytearray(self.data), dtype=dtype).view(shape)


class Branch(msgspec.Struct, frozen=True, array_like=True):
    """A decision that the model took on a tensor's value, and the operators that compute that tensor."""

    ops: tuple[Op, ...]
    condition: Value
    taken: bool


class Graph(msgspec.Struct, frozen=True, dict=True):
    inputs: tuple[Value, ...]
    counters: tuple[Symbol | int, ...]
    """The whole numbers among the arguments that change from call to call, such as a cache's length."""
    parameters: tuple[Value, ...]
    buffers: tuple[Value, ...]
    literals: tuple[Literal, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value | Symbol | Expr, ...]
    kept: frozenset[int]
    """The outputs that go into the state only, and so need not be gathered."""
    result: Any
    """How to build the returned structure from `outputs`; see `capture.pytree`."""
    updates: Any
    """The objects among the arguments that the call changes, and their new contents."""
    given: tuple[tuple[Symbol | int, ...], ...]
    """For each input and dim, the symbol that takes its size, or the size that it must have."""
    guards: tuple[Expr, ...]
    """What the sizes must satisfy for the model to take the captured path."""
    branches: tuple[Branch, ...]
    sizes: dict[int, int]
    """The value that each symbol had in the captured call."""
    written: frozenset[str]
    """The values whose memory is written in place."""
    pins: dict[str, Annotation]
    """How the user wants parameters and buffers to be stored."""
    train: bool
    trainable: frozenset[str]
    """The parameters and inputs that get a gradient."""
    loss: int | None
    """When training, the output that a step starts its backward pass from."""
    modules: dict[str, str]
    """The class of each submodule, by which a plan knows its model."""
    axes: Axes = ()
    """Those that the annotations refer to, if their sub-meshes are not slices of the given mesh."""
    batch_norm: str = ""
    """Where the model first normalises by the statistics of a batch."""
    checkpoints: bool = False
    """The model uses `torch.utils.checkpoint`, and so asks for recomputation."""
    device_type: str = "cpu"
    """Whose branches and autocast rules the model took, as torch names it."""
    as_written: tuple[tuple[str, str], ...] = ()
    """The modules that cannot be captured, each with a reason. If there are any, this graph is a sketch: it
    serves to choose layouts, and is never run."""
    grad_mode: bool | None = None
    """Whether gradients must be enabled in a call, if that matters although the graph computes none."""
    sets_up: str = ""
    """What the call sets up in the model on first use. The graph serves for planning, and the first call has
    to run as written."""
    asks_strides: bool = False
    """It serves contiguous inputs only."""
    inner: dict[int, tuple[int, ...]] = {}
    """When training: the outputs from which others are computed, each with those others."""
    kept_whole: tuple[str, ...] = ()
    """For a sketch: the weights whose class the model asks for. A shard is of another class."""
    stored_bits: dict[str, float] = {}
    """For each quantized parameter, the bits that an element takes with its share of the scales."""

    @functools.cached_property
    def quantized(self) -> dict[str, float]:
        """As `stored_bits`, with the views and casts of those parameters, which stay quantized."""
        bits = dict(self.stored_bits)
        for op in self.ops if bits else ():
            is_view = op.annotation or op.kind in ("aten.permute", "aten.detach", "aten.to")
            if is_view and op.inputs[0].name in bits:
                bits[op.results[0].name] = bits[op.inputs[0].name]
        return bits

    @functools.cached_property
    def needs_gradient(self) -> frozenset[str]:
        names = set(self.trainable)
        values = (*self.inputs, *self.buffers, *(value for op in self.ops for value in op.results))
        floats = {value.name for value in values if "float" in value.dtype or "complex" in value.dtype}
        # A write reaches every alias of its target, so any written memory may need one.
        names |= floats & self.written if names else set()
        for op in self.ops if names else ():
            if op.kind != "aten.detach" and any(value.name in names for value in op.inputs):
                names.update(value.name for value in op.results if value.name in floats)
        return frozenset(names)

    @functools.cached_property
    def has_side_effects(self) -> bool:
        """Whether it changes more than its arguments, so that a run too many would show."""
        return any(each.name in self.written for each in self.weights) or any(op.is_random for op in self.ops)

    @functools.cached_property
    def can_repeat(self) -> bool:
        """Whether two runs do what one does. A buffer may be written before it is read, as in LongRoPE."""
        unread = {value.name for value in self.weights} & self.written
        for op in self.ops:
            names = [value.name for value in op.inputs]
            if op.is_random or unread.intersection(names[op.kind == "aten.copy_" :]):
                return False
            unread.difference_update(names)
        return True

    @functools.cached_property
    def first_to_give_size(self) -> Op | None:
        return next((op for op in self.ops if op.gives_size), None)

    @functools.cached_property
    def branched_on(self) -> frozenset[str]:
        """The tensors whose values decide whether the graph serves a call."""
        used = (value for branch in self.branches for op in branch.ops for value in op.inputs)
        return frozenset(value.name for value in (*used, *(branch.condition for branch in self.branches)))

    @functools.cached_property
    def verdicts(self) -> dict[tuple[tuple[int, int], ...], bool]:
        """Whether the branches go the captured way, by the sizes met so far, if they read no input."""
        return {}

    @functools.cached_property
    def weightlike(self) -> frozenset[str]:
        """The parameters, and what derives from them alone."""
        names = {value.name for value in self.parameters}
        for op in self.ops:
            if op.inputs and all(value.name in names for value in op.inputs):
                names.update(value.name for value in op.results)
        return frozenset(names)

    @functools.cached_property
    def unused_parameters(self) -> list[Value]:
        used = {value.name for op in self.ops for value in op.inputs}
        return [value for value in self.parameters if value.name not in used]

    @functools.cached_property
    def labels(self) -> dict[int, int]:
        """The inputs that are the targets of a loss and are not looked up, with the value that it skips."""
        origins = {value.name: index for index, value in enumerate(self.inputs)}
        labels, looked_up = {}, set()
        for op in self.ops:
            name = op.kind.removeprefix("aten.")
            if name in _KEEP_VALUES.split() and op.inputs[0].name in origins:
                origins[op.results[0].name] = origins[op.inputs[0].name]
            elif (
                name in CLASS_LOSSES and op.get("target").name in origins and "int" in op.get("target").dtype
            ):
                labels[origins[op.get("target").name]] = op.get("ignore_index", -100)
            elif name == "embedding":
                looked_up.add(origins.get(op.inputs[1].name))
        return {leaf: ignored for leaf, ignored in labels.items() if leaf not in looked_up}

    @property
    def batch(self) -> Symbol | None:
        """The size of the first input's first dim, unless that is fixed."""
        return next((v.shape[0] for v in self.inputs if v.shape and isinstance(v.shape[0], Symbol)), None)

    @property
    def weights(self) -> tuple[Value, ...]:
        """What the module holds."""
        return self.parameters + self.buffers

    def sources(self) -> list[Value]:
        """The tensors that no operator makes."""
        return [*self.inputs, *self.weights, *(literal.value for literal in self.literals)]

    def sizes_in(self, shapes: Sequence[Shape], counters: Sequence[int]) -> dict[int, int] | None:
        """The value of each symbol in a call of this kind, or None if this graph does not serve its sizes."""
        sizes: dict[int, Any] = {}
        for given, shape in zip((*self.given, self.counters), (*shapes, counters), strict=True):
            for expected, size in zip(given, shape, strict=True):
                if size != (
                    sizes.setdefault(expected.number, size) if isinstance(expected, Symbol) else expected
                ):
                    return None
        return sizes if all(evaluate(guard, sizes) for guard in self.guards) else None


def bytes_of(tensor: torch.Tensor) -> Any:
    """A tensor's bytes, as a flat NumPy array. It shares memory with a contiguous CPU tensor."""
    flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
