"""Cuts a rank's graph into the subgraphs that can be compiled, and the steps between them."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from meshwright.backends.inductor.dataflow import ends_of, ends_reached, is_float, order_matters
from meshwright.lowering.rank_graph import RankGraph, sizes_in
from meshwright.sharding.op import Items, Op, Value
from meshwright.sharding.sizes import Expr, Size, Symbol, symbols

_PURE_INTRINSICS = {"local.mean_part"}
_INDICES = {"index", "indices", "target", "offsets", "offs"}
_CHECKS_INTEGERS = {"div", "floor_divide", "remainder", "fmod", "pow", "one_hot", "repeat_interleave"}
_WHOLE_RESULT = {"int", "floor", "ceil"}
_WHOLE_FROM_WHOLE = {"add", "mul", "floordiv", "mod", "min", "max", "abs", "same"}
VIEWS = {"aten.reshape", "aten.permute", "aten.expand", "aten.slice", "aten.select", "aten.split_with_sizes"}
VIEWS |= {"aten.detach", "aten.alias"}
_FEWEST_OPS_OF_A_BLOCK = 12


@dataclass(frozen=True)
class Subgraph:
    """Consecutive operators, as a graph of their own."""

    graph: RankGraph
    is_compiled: bool
    learning: frozenset[str]
    """The inputs that were foreseen to need a gradient."""
    cut_off: frozenset[str]
    """The inputs and outputs through which no gradient can flow."""
    ordered: frozenset[str]
    """The inputs whose order in memory decides which element gets which random number."""

    @property
    def symbols(self) -> list[int]:
        """The sizes that it reads from outside."""
        read = (symbol for op in self.graph.ops for size in sizes_in(op) for symbol in symbols(size))
        made = {symbol for op in self.graph.ops for symbol in _symbols_made(op)}
        return list(dict.fromkeys(symbol.number for symbol in read if symbol not in made))


@dataclass(frozen=True)
class CanonicalSubgraph:
    """A subgraph without its names, so that those of equal layers are equal. Its sizes are polynomials."""

    graph: RankGraph
    cut_off: frozenset[str]
    symbol_count: int

    def digest(self) -> str:
        parts = (self.graph.inputs, self.graph.ops, self.graph.outputs, sorted(self.cut_off))
        return hashlib.sha256(msgspec.msgpack.encode(parts)).hexdigest()


def subgraphs(graph: RankGraph, learning: set[str]) -> list[Subgraph]:
    """`learning` names the values that may need a gradient. `graph` has no annotations."""
    ends, ordered = ends_reached(graph, learning), order_matters(graph)
    runs: list[tuple[bool, list[Op]]] = []
    for is_compiled, run in _runs(graph.ops, ends):
        if runs and not (is_compiled or runs[-1][0]):
            runs[-1][1].extend(run)
        elif run:
            runs.append((is_compiled, run))
    last_use = {value.name: index for index, (_, run) in enumerate(runs) for op in run for value in op.inputs}
    last_use |= {output.name: len(runs) for output in graph.outputs if isinstance(output, Value)}
    found = []
    for index, (is_compiled, run) in enumerate(runs):
        made: dict[str, Value] = {}
        inputs: dict[str, Value] = {}
        for op in run:
            inputs |= {value.name: value for value in op.inputs if value.name not in made}
            made |= {value.name: value for value in op.results}
        outputs: list[Any] = [value for name, value in made.items() if last_use.get(name, 0) > index]
        live = {v.name for op in run if ends_of(op, ends) for v in op.inputs if v.name in learning}
        cut_off = (inputs.keys() - live) | {value.name for value in outputs if not ends[value.name]}
        outputs += [symbol for op in run for symbol in _symbols_made(op)]
        part = dataclasses.replace(graph, inputs=tuple(inputs.values()), ops=run, outputs=tuple(outputs))
        names = frozenset(inputs)
        found.append(Subgraph(part, is_compiled, names & learning, frozenset(cut_off), names & ordered))
    return found


def canonical_of(subgraph: Subgraph) -> tuple[CanonicalSubgraph, list[Size]]:
    """Also what each of the form's symbols stands for."""
    names: dict[str, str] = {}
    atoms: dict[Size, Symbol] = {}

    def visit(arg: Any) -> Any:
        if isinstance(arg, Value):
            name = names.setdefault(arg.name, f"v{len(names)}")
            return Value(name, tuple(map(visit, arg.shape)), arg.dtype)
        if isinstance(arg, Items):
            return Items(tuple(map(visit, arg.items)))
        if isinstance(arg, Expr) and arg.function in ("add", "mul"):
            return Expr(arg.function, tuple(map(visit, arg.args)))
        return atoms.setdefault(arg, Symbol(len(atoms))) if isinstance(arg, Symbol | Expr) else arg

    inputs = tuple(map(visit, subgraph.graph.inputs))
    ops = [
        Op(op.target, {k: visit(v) for k, v in op.args.items()}, tuple(map(visit, op.outputs)))
        for op in subgraph.graph.ops
    ]
    graph = RankGraph(inputs, ops, tuple(map(visit, subgraph.graph.outputs)))
    return CanonicalSubgraph(graph, frozenset(names[name] for name in subgraph.cut_off), len(atoms)), list(
        atoms
    )


def _runs(ops: list[Op], ends: dict[str, int]) -> Iterator[tuple[bool, list[Op]]]:
    """All the operators in order, and whether each run of them is worth compiling."""
    for compilable, group in itertools.groupby(ops, _is_compilable):
        members = list(group)
        for run in (
            [r for block in _by_block(members) for r in _by_ends(block, ends)] if compilable else [members]
        ):
            if not compilable or sum(op.kind not in VIEWS for op in run) < 2:
                yield False, run
                continue
            # Equal layers differ in whether they reshape before a collective or after it.
            first, *_, last = (index for index, op in enumerate(run) if op.kind != "aten.reshape")
            yield from ((False, run[:first]), (True, run[first : last + 1]), (False, run[last + 1 :]))


def _is_compilable(op: Op) -> bool:
    """Whether its results follow from its arguments alone, and compiled code treats bad values alike."""
    if op.has_side_effects or op.is_random or op.gives_size or not op.results:
        return False
    if any("complex" in value.dtype for value in op.tensors) or not all(map(_is_whole, sizes_in(op))):
        return False
    if not op.target.startswith("aten."):  # another library's operator can change while its name stays
        return op.target in _PURE_INTRINSICS
    # Compiled code wraps a negative index around, and ends the process where torch would raise.
    if any(isinstance(op.args[name], Value | Items) for name in _INDICES & op.args.keys()):
        return False
    return op.kind.removeprefix("aten.") not in _CHECKS_INTEGERS or is_float(op.results[0])


def _is_whole(size: object) -> bool:
    if isinstance(size, Expr) and size.function not in _WHOLE_RESULT:
        return size.function in _WHOLE_FROM_WHOLE and all(map(_is_whole, size.args))
    return not isinstance(size, float)


def _symbols_made(op: Op) -> list[Symbol]:
    return [each for each in op.outputs if isinstance(each, Symbol)] + [symbol for symbol, _, _ in op.binds]


def _by_block(ops: list[Op]) -> list[list[Op]]:
    """Layers that no collective separates are cut apart, so that one is compiled for all of them."""
    groups = [(name, list(group)) for name, group in itertools.groupby(ops, lambda op: op.block)]
    is_layer = [bool(name) and len(group) >= _FEWEST_OPS_OF_A_BLOCK for name, group in groups]
    if sum(is_layer) < 2:
        return [ops]
    runs: list[list[Op]] = []
    for index, (_, group) in enumerate(groups):
        if index and not (is_layer[index] or is_layer[index - 1]):
            runs[-1] += group
        else:
            runs.append(group)
    return runs


def _by_ends(ops: list[Op], ends: dict[str, int]) -> list[list[Op]]:
    """To autograd a compiled subgraph is one node, so all of it must serve the same outputs.

    Otherwise a loss would reach weights that it does not depend on, and collectives that other ranks skip.
    """
    runs: list[list[Op]] = [[]]
    current = 0
    for op in ops:
        reached = ends_of(op, ends)
        if current and reached and reached != current:
            runs.append([])
        current = reached or current
        runs[-1].append(op)
    return runs
