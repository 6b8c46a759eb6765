"""Records the operators that a model runs on fake tensors.

Under inference mode a dispatch mode sees `linear` and `scaled_dot_product_attention` whole, as
`torch.export` does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.decompositions import with_plain_sums
from meshwright.capture.fake_operators import CPU, Fakes
from meshwright.capture.frames import location
from meshwright.capture.graph import Literal
from meshwright.capture.graph_breaks import GraphBreaks
from meshwright.capture.operators import (
    DROPOUTS,
    as_list,
    by_shape,
    check_squeeze,
    functional_view,
    is_dropout,
    is_random,
    may_fail_on_values,
    with_values,
    written_by,
)
from meshwright.capture.read_tracer import ReadTracer
from meshwright.capture.symbolic import SYMBOLIC, Symbols
from meshwright.errors import CaptureError
from meshwright.sharding.annotation import Annotation
from meshwright.sharding.mesh import Mesh
from meshwright.sharding.op import operator_name
from meshwright.torch_compat import FakeTensor, TorchDispatchMode, tree_map_only

aten = torch.ops.aten
_IDENTITIES = {aten.detach_.default, aten.requires_grad_.default}
_ITEMS = {aten.item.default, aten._local_scalar_dense.default}


@dataclass(eq=False)
class Tensor:
    """A tensor as it was when an operator made it."""

    name: str
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    base: Tensor | None = None
    """The tensor whose memory this one shares."""
    sources: frozenset[str] = frozenset()
    """The kinds of tensor that its values derive from: "input", "parameter", "buffer", "random", "size"."""
    is_written: bool = False
    needs_grad: bool = False
    """It would need a gradient."""

    @property
    def root(self) -> Tensor:
        return self.base or self

    @property
    def unmarked_name(self) -> str:
        """A marked tensor is named after its source, with `@` and a number."""
        return self.name.partition("@")[0]


@dataclass(eq=False)
class Call:
    operator: Any
    args: dict[str, Any]
    outputs: list[Any]
    module: str
    line: str
    writes: list[Tensor] = field(default_factory=list)
    is_random: bool = False
    draws_by_shard: bool = False
    annotation: Annotation | None = None
    chunk: int = 0
    owners: tuple[int, ...] = ()
    binds: list[tuple[Any, int, int]] = field(default_factory=list)


class Recorder(TorchDispatchMode):
    tracer: ReadTracer
    graph_breaks: GraphBreaks

    def __init__(
        self, module_paths: dict[int, str], mesh: Mesh, train: bool, fixed_sizes: bool, spreads_batch: bool
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mesh, self.train, self.chunk = mesh, train, 0
        self.owners: tuple[int, ...] = ()
        self.batch_norm, self.checkpoints = "", False
        self.spreads_batch = spreads_batch
        self.symbols = Symbols(fixed_sizes)
        self.fakes = Fakes(self.symbols)
        self.calls: list[Call] = []
        self.literals: dict[Tensor, Literal] = {}
        self.decide: Callable[[Tensor], bool | None] = lambda condition: None
        """The truth of a tensor in the captured call, where a graph can check it in later calls."""
        self.can_decide: Callable[[Tensor], bool] = lambda tensor: False
        """Whether `decide` can tell of a condition on this tensor."""
        self.device_type = "cpu"
        """Of the device that the model is shown."""
        self.part = ""
        """The path of the module whose `forward` is captured."""
        self.guess: Callable[[str, torch.dtype, torch.Tensor | None], Any] | None = None
        """For a sketch: a value for a line that reads one of this dtype, given the example's if known."""
        self.value_of: Callable[[Tensor], torch.Tensor | None] = lambda tensor: None
        """In the captured call, of a tensor that derives from whole-number inputs alone."""
        self.frozen: list[tuple[torch.Tensor, Literal]] = []
        self.asks_strides = self.makes_learners = False
        self._module_paths = module_paths
        self._tensors: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._fakes_of_real: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._count = 0

    def source(self, name: str, shape: Any, dtype: torch.dtype, kind: str | None) -> torch.Tensor:
        """A fake tensor that enters the graph from outside."""
        fake = self.fakes.empty(shape, dtype)
        self._remember(fake, name, None, frozenset([kind] if kind else []))
        return fake

    def stand_in(self, real: torch.Tensor, fake: torch.Tensor) -> None:
        """Use `fake` wherever the model reaches `real` by a way of its own, such as a list."""
        self._fakes_of_real[id(real)] = (real, fake)

    def tensor(self, tensor: torch.Tensor) -> Tensor:
        return self._tensors[id(self._as_fake(tensor))][1]

    def annotate(self, tensor: torch.Tensor, annotation: Annotation, in_place: bool) -> torch.Tensor:
        """An alias that carries an annotation. With `in_place`, `tensor` stands for it from now on."""
        return self._alias(aten.alias.default, tensor, in_place, annotation)

    def opaque(self, operator: Any, args: dict[str, Any], results: list[torch.Tensor]) -> list[torch.Tensor]:
        """Records a call whose results are known to be like these."""
        fakes, sources = (
            [self.fakes.like(each) for each in results],
            [self.tensor(each).sources for each in results],
        )
        outputs = [
            self._remember(fake, self._new_name(operator), None, own)
            for fake, own in zip(fakes, sources, strict=True)
        ]
        for output in outputs:
            output.needs_grad = output.dtype.is_floating_point and any(
                each.needs_grad for each in args["tensors"]
            )
        self.calls.append(
            Call(operator, args, outputs, *self._location(), chunk=self.chunk, owners=self.owners)
        )
        return fakes

    def knows(self, item: object) -> bool:
        """Whether `item` is a tensor that the graph uses or makes."""
        return id(item) in self._tensors or id(item) in self._fakes_of_real

    def are_one(self, real: Any, fake: Any) -> bool:
        """Whether an operator has handed `real` back as it was, and so gave its stand-in."""
        return id(real) in self._fakes_of_real and self._fakes_of_real[id(real)][1] is fake

    def line(self) -> str:
        return self._location()[1]

    def note_batch_norm(self) -> None:
        self.batch_norm = self.batch_norm or " at ".join(filter(None, self._location()))

    def _alias(
        self, operator: Any, tensor: torch.Tensor, in_place: bool, annotation: Annotation | None = None
    ) -> torch.Tensor:
        source = self.tensor(tensor)
        fake = self._as_fake(tensor) if in_place else self.fakes.like(tensor)
        name = f"{source.name}@{len(self.calls)}" if annotation else self._new_name(operator)
        alias = self._remember(fake, name, source.root, source.sources)
        alias.needs_grad = source.needs_grad and operator is not aten.detach.default
        self.calls.append(
            Call(
                operator,
                {"self": source},
                [alias],
                *self._location(),
                annotation=annotation,
                chunk=self.chunk,
            )
        )
        return fake

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.prim.device.default:
            return CPU
        paused = self.tracer.pause()
        try:
            return self._record(operator, args, kwargs or {})
        finally:
            self.tracer.resume(paused)

    def _record(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if operator is aten.detach.default or operator in _IDENTITIES:
            cuts_gradient = self.train and operator is not aten.requires_grad_.default
            if cuts_gradient or operator is aten.detach.default:
                return self._alias(aten.detach.default, args[0], operator is not aten.detach.default)
            return args[0]
        if operator is aten.is_nonzero.default or (operator in _ITEMS and args[0].dtype == torch.bool):
            with torch_compat.without_dispatch_modes():
                condition = self.tensor(args[0])
                truth = False if self._has_no_chance(condition) else self.decide(condition)
            if truth is not None:
                return truth
        if self.guess and (operator is aten.is_nonzero.default or operator in _ITEMS):
            dtype = torch.bool if operator is aten.is_nonzero.default else args[0].dtype
            with torch_compat.without_dispatch_modes():
                known = self.value_of(self.tensor(args[0]))
            return self.guess(self.line(), dtype, known)
        if may_fail_on_values(operator) and self.tracer.would_catch():
            self.graph_breaks.refuse(
                f"would catch a failure of {operator_name(operator)}, and a graph cannot", may_go_on=True
            )
        if operator is aten.lift_fresh.default:
            operator = aten.clone.default
        schema = torch_compat.schema_of(operator)
        named = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        if named.get("generator") is not None:
            self.graph_breaks.refuse("draws from a generator of its own", may_go_on=True)
            named["generator"] = None
        if operator_name(operator) in DROPOUTS and not (named["train"] and named["p"]):
            return args[0]
        if operator is aten.embedding.default and named.get("sparse"):
            named["sparse"] = self.tensor(named["weight"]).needs_grad
        if operator is aten.batch_norm.default and named["training"]:
            self.note_batch_norm()
        if spelled_out := with_plain_sums(operator, named, self.spreads_batch) or by_shape(operator, named):
            with self:
                return spelled_out()
        if self.train and not torch.is_grad_enabled() and torch.Tag.inplace_view not in operator.tags:
            grad_inputs = [
                each
                for each in written_by(operator, named)
                if each is not None and self.tensor(each).needs_grad
            ]
            if grad_inputs:
                return self._write_unseen(operator, named, grad_inputs)
        named = {name: self._prepare(arg) for name, arg in named.items()}
        fakes = [leaf for leaf in _leaves(named) if isinstance(leaf, torch.Tensor)]
        call = Call(operator, {name: self._freeze(arg) for name, arg in named.items()}, [], *self._location())
        if torch.Tag.inplace_view in operator.tags:
            call.operator = functional_view(operator, call.line)
        else:
            call.writes = [self.tensor(tensor) for tensor in written_by(operator, named)]
        call.chunk, call.owners = self.chunk, self.owners
        check_squeeze(operator, named, call.line)
        call.is_random = is_random(operator, named)
        call.draws_by_shard = self.spreads_batch and is_dropout(operator)
        needs_grad = any(self.tensor(fake).needs_grad for fake in with_values(operator, fakes))

        result, aliases = self.fakes.run(operator, named, len(args), fakes)
        if not schema.is_mutable and any(result is fake for fake in fakes):
            return result
        sources = frozenset(["random"] if call.is_random else []).union(
            *(self.tensor(f).sources for f in fakes)
        )
        if any(isinstance(leaf, SYMBOLIC) for leaf in _leaves(named)):
            sources |= {"size"}
        for tensor in call.writes:
            tensor.root.sources |= sources
        bases = [None if alias is None else self.tensor(fakes[alias]).root for alias in aliases]
        for index, (output, base) in enumerate(zip(as_list(result), bases, strict=False)):
            if isinstance(output, torch.Tensor):
                call.outputs.append(self._remember(output, self._new_name(operator), base, sources))
                call.outputs[-1].needs_grad = needs_grad and (
                    output.is_floating_point() or output.is_complex()
                )
                shape = call.outputs[-1].shape
                self.symbols.untangle(shape)
                if self.symbols.multiplies_values(shape):  # torch takes seconds for each operator on these
                    self.graph_breaks.refuse("makes a tensor whose size is a product of a tensor's values")
                new = [(self.symbols.unnamed(size), dim) for dim, size in enumerate(shape)]
                call.binds += [(self.symbols.name(symbol), index, dim) for symbol, dim in new if symbol]
            else:
                symbol = self.symbols.unnamed(output)
                call.outputs.append(symbol and self.symbols.name(symbol))
        if any(call.outputs) or not schema.returns:
            self.calls.append(call)
        if self.train and not torch.is_grad_enabled():
            self.cut_gradients(as_list(result))
        return result

    def _has_no_chance(self, condition: Tensor) -> bool:
        """Whether it is `torch.rand(...) < 0`, as LayerDrop asks even when it is switched off."""
        last = self.calls[-1] if self.calls else None
        if not (last and last.operator is aten.lt.Scalar and last.outputs == [condition]):
            return False
        drawn, chance = last.args["self"].root, last.args["other"]
        if not isinstance(chance, int | float) or chance > 0:
            return False
        # Its values come from the latest call that made it or wrote to it.
        for call in reversed(self.calls):
            if any(each is drawn for each in call.outputs) or any(each.root is drawn for each in call.writes):
                return "aten.rand.default" in (str(call.operator), call.args.get("target"))
        return False

    def _write_unseen(self, operator: Any, named: dict[str, Any], targets: list[torch.Tensor]) -> Any:
        """A write under `no_grad` changes the values, and leaves the way of their gradient as it was."""
        aliases = {id(each): self._alias(aten.detach.default, each, in_place=False) for each in targets}
        originals = {id(aliases[id(each)]): each for each in targets}
        with self:
            result = operator(**tree_map_only(torch.Tensor, lambda each: aliases.get(id(each), each), named))
        return tree_map_only(torch.Tensor, lambda each: originals.get(id(each), each), result)

    def cut_gradients(self, results: list[Any]) -> None:
        """For work under `no_grad`."""
        for result in results:
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                self._alias(aten.detach.default, result, in_place=True)

    def _prepare(self, arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [self._prepare(each) for each in arg]
        if isinstance(arg, torch.device):
            return CPU
        return self._as_fake(arg) if isinstance(arg, torch.Tensor) else arg

    def _freeze(self, arg: Any) -> Any:
        if isinstance(arg, list):
            return [self._freeze(each) for each in arg]
        return self.tensor(arg) if isinstance(arg, torch.Tensor) else arg

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._tensors:
            return tensor
        if id(tensor) not in self._fakes_of_real:
            if isinstance(tensor, FakeTensor) or tensor.is_meta:
                raise CaptureError(
                    f"{self._location()[1]}: a tensor of shape {list(tensor.shape)} has no values and is "
                    "not a parameter. Create it on a real device, with ordinary operators."
                )
            fake = self.source(f"literal:{len(self.literals)}", tensor.shape, tensor.dtype, None)
            self.stand_in(tensor, fake)
            with torch_compat.without_dispatch_modes():
                self.literals[self.tensor(fake)] = Literal.of(self.tensor(fake).name, tensor)
            self.frozen.append((tensor, self.literals[self.tensor(fake)]))
        return self._fakes_of_real[id(tensor)][1]

    def _remember(
        self, fake: torch.Tensor, name: str, base: Tensor | None, sources: frozenset[str]
    ) -> Tensor:
        tensor = Tensor(name, tuple(fake.shape), fake.stride(), fake.dtype, base, sources)
        self._tensors[id(fake)] = (fake, tensor)
        return tensor

    def _new_name(self, operator: Any) -> str:
        self._count += 1
        return f"{operator_name(operator).strip('_')}:{self._count}"

    def _location(self) -> tuple[str, str]:
        module, line = location(self._module_paths)
        return module or self.part, line


def current_recorder() -> Recorder | None:
    """That of this thread, while the model's code runs. None while the recorder itself is at work."""
    return next((mode for mode in torch_compat.dispatch_modes() if isinstance(mode, Recorder)), None)


def _leaves(named: dict[str, Any]) -> list[Any]:
    return [leaf for arg in named.values() for leaf in as_list(arg)]
