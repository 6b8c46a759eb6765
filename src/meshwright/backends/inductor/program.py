"""A rank's program in which the subgraphs between collectives are compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from meshwright.backends.inductor import compiler
from meshwright.backends.inductor.dataflow import may_need_grad, without_annotations
from meshwright.backends.inductor.none_grads import preserve_none_grads
from meshwright.backends.inductor.partition import CanonicalSubgraph, Subgraph, canonical_of, subgraphs
from meshwright.lowering.codegen import Program, generate
from meshwright.lowering.group import Group
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Value, from_name
from meshwright.sharding.sizes import Sizes, Symbol, evaluate

DEVICE_TYPES = ("cpu", "cuda")
_MOST_VERSIONS = 8
"""Of one subgraph. One that needs new code for every size is left uncompiled from then on."""

_Run: TypeAlias = Callable[[Sequence[torch.Tensor], Sizes], Sequence[Any]]
_substitute: ContextVar[Callable[[RankGraph], _Run] | None] = ContextVar("substitute", default=None)


def compile_program(
    graph: RankGraph,
    symbols: Sequence[int],
    weights: Mapping[str, torch.Tensor],
    groups: Sequence[Group],
    device: torch.device,
) -> Program:
    """As `generate`. Each subgraph is compiled, or taken from the cache, when it is first reached."""
    plain = generate(graph, symbols, weights, groups, device)
    if substitute := _substitute.get():
        return dataclasses.replace(plain, run=substitute(graph))  # type: ignore[arg-type]
    if device.type not in DEVICE_TYPES:
        message = f"compile=True serves CPU and CUDA devices. On {device.type} the model runs uncompiled."
        warnings.warn(message, stacklevel=1)
        return plain

    @functools.cache
    def schedule(grad_inputs: frozenset[str]) -> _Schedule:
        return _Schedule(without_annotations(graph), grad_inputs, weights, groups, device)

    def run(inputs: Sequence[torch.Tensor], sizes: Sizes) -> list[Any]:
        given = {value.name: tensor for value, tensor in zip(graph.inputs, inputs, strict=True)}
        sources = (*weights.items(), *given.items()) if torch.is_grad_enabled() else ()
        return schedule(frozenset(name for name, each in sources if each.requires_grad)).run(given, sizes)

    note = "# Compiled by Inductor, in subgraphs between the collectives.\n"
    return dataclasses.replace(plain, source=note + plain.source, run=run)


@contextlib.contextmanager
def substituting(substitute: Callable[[RankGraph], _Run]) -> Iterator[None]:
    """Meanwhile, this thread's compiled programs run what `substitute` makes of their graphs."""
    token = _substitute.set(substitute)
    try:
        yield
    finally:
        _substitute.reset(token)


def reason_of(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[0][:300].rstrip('.') if lines else 'no message'}"


@dataclass(frozen=True)
class _Step:
    run: _Run
    inputs: list[str]
    outputs: list[str | int]
    """The name of a tensor, or the number of a symbol."""
    done: list[str]
    """The tensors that nothing needs after it."""


class _Schedule:
    def __init__(
        self,
        graph: RankGraph,
        grad_inputs: Collection[str],
        weights: Mapping[str, torch.Tensor],
        groups: Sequence[Group],
        device: torch.device,
    ) -> None:
        self._outputs, self._weights = graph.outputs, weights
        parts = subgraphs(graph, may_need_grad(graph, grad_inputs))
        last_use = {value.name: index for index, part in enumerate(parts) for value in part.graph.inputs}
        last_use |= {output.name: -1 for output in graph.outputs if isinstance(output, Value)}
        versions: dict[str, _Versions] = {}
        self._steps = []
        for index, part in enumerate(parts):
            plain = functools.cache(functools.partial(generate, part.graph, part.symbols, {}, groups, device))
            run = _compiled(part, plain, versions, device) if part.is_compiled else plain().run
            names = [value.name for value in part.graph.inputs]
            outputs: Any = part.graph.outputs
            targets = [each.number if isinstance(each, Symbol) else each.name for each in outputs]
            self._steps.append(_Step(run, names, targets, [n for n in names if last_use[n] == index]))

    def run(self, inputs: Mapping[str, torch.Tensor], sizes: Sizes) -> list[Any]:
        # Tensors are under their names and sizes under their numbers.
        known: dict[Any, Any] = {**self._weights, **inputs}
        known.update(sizes)
        for step in self._steps:
            known.update(
                zip(step.outputs, step.run([known[name] for name in step.inputs], known), strict=True)
            )
            for name in step.done:
                del known[name]
        return [known[out.name] if isinstance(out, Value) else evaluate(out, known) for out in self._outputs]


def _compiled(
    subgraph: Subgraph, plain: Callable[[], Program], shared: dict[str, _Versions], device: torch.device
) -> _Run:
    form, atoms = canonical_of(subgraph)
    versions = shared.setdefault(form.digest(), _Versions(form, device))
    needs = list(dict.fromkeys(need for op in subgraph.graph.ops for need in op.needs))
    dtypes = [from_name(value.dtype) for value in subgraph.graph.inputs]
    is_cut_off = [value.name in subgraph.cut_off for value in subgraph.graph.inputs]
    constant = [i for i, value in enumerate(subgraph.graph.inputs) if value.name not in subgraph.learning]
    ordered = [index for index, value in enumerate(subgraph.graph.inputs) if value.name in subgraph.ordered]

    def run(inputs: Sequence[torch.Tensor], sizes: Sizes) -> Sequence[Any]:
        # Compiled code takes its inputs' dtypes on trust, and has no branch for an empty share.
        if [each.dtype for each in inputs] != dtypes or not all(evaluate(need, sizes) for need in needs):
            return plain().run(inputs, sizes)
        if ordered and not all(inputs[index].is_contiguous() for index in ordered):
            return plain().run(inputs, sizes)
        tensors, needs_grad = [each.contiguous() for each in inputs], (False,) * len(inputs)
        if torch.is_grad_enabled():
            if any(inputs[index].requires_grad for index in constant):  # as after a write into a buffer
                return plain().run(inputs, sizes)
            tensors = [each.detach() if cut else each for each, cut in zip(tensors, is_cut_off, strict=True)]
            needs_grad = tuple(each.requires_grad for each in tensors)
        values = tuple([evaluate(atom, sizes) for atom in atoms])
        function = versions.find(values, needs_grad)
        if function and any(needs_grad):
            return preserve_none_grads(functools.partial(function, *values), tensors)
        return function(*values, *tensors) if function else plain().run(inputs, sizes)

    return run


class _Versions:
    """The code for one form, by the sizes that it serves and the inputs that need a gradient."""

    def __init__(self, form: CanonicalSubgraph, device: torch.device) -> None:
        self._form, self._device = form, device
        self._known: list[tuple[tuple[bool, ...], compiler.Compiled]] = []
        self._latest: tuple[object, Callable[..., Any] | None] = (None, None)
        self._has_given_up = False

    def find(self, values: tuple[Any, ...], needs_grad: tuple[bool, ...]) -> Callable[..., Any] | None:
        """None where the subgraph has to run uncompiled."""
        if any(type(value) is not int for value in values):  # a number that `item()` read
            return None
        latest = self._latest
        if latest[0] != (values, needs_grad):
            fits = (each for flags, each in self._known if flags == needs_grad and each.domain.holds(values))
            found = next(fits, None) or self._add(values, needs_grad)
            latest = self._latest = ((values, needs_grad), found.run if found else None)
        return latest[1]

    def _add(self, values: tuple[int, ...], needs_grad: tuple[bool, ...]) -> compiler.Compiled | None:
        if self._has_given_up:
            return None
        if len(self._known) == _MOST_VERSIONS:
            self._give_up(f"it has needed new code for {_MOST_VERSIONS} sizes")
            return None
        try:
            found = compiler.obtain(self._form, values, needs_grad, self._device)
        except Exception as error:
            self._give_up(f"{reason_of(error)}. `meshwright kernels build` reports every such part")
            return None
        self._known.append((needs_grad, found))
        return found

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        warnings.warn(f"A part of the model runs uncompiled: {reason}.", stacklevel=1)
