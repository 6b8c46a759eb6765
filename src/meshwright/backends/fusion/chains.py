"""Looks for chains of pure operators in a rank's graph, and puts checked kernels in their place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from meshwright.backends.base import Context
from meshwright.backends.fusion.patterns import Match, Matcher
from meshwright.backends.kernel_checks import Kernel
from meshwright.capture.cleanup import without_unused
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value, resolve

FLOATS = ("float32", "bfloat16", "float16")


def with_chains_replaced(graph: RankGraph, context: Context, find: Callable[[Chains], None]) -> RankGraph:
    """`find` is called for the graph, and for each region of it that is recomputed."""
    written = set(context.whole.written)

    def rewritten(part: RankGraph) -> RankGraph:
        ops = []
        for op in part.ops:
            if op.target == "local.recomputed":
                body: Any = rewritten(op.get("body"))
                op = op.with_args(body=body)
            elif any(value.name in written for value in op.inputs) and (not op.is_torchs or is_view(op)):
                written.update(value.name for value in op.results)
            ops.append(op)
        chains = Chains(replace(part, ops=ops), context, written)
        find(chains)
        return chains.rewritten()

    return rewritten(graph)


def is_view(op: Op) -> bool:
    """A cast to another dtype is none, whatever its schema says."""
    return op.is_torchs and resolve(op.target).is_view and cast_source(op) is None


def cast_source(op: Op | None) -> Value | None:
    """The input, if all that `op` does is to change one float dtype to another."""
    if op is None or op.kind not in ("aten.to", "aten._to_copy") or op.get("memory_format"):
        return None
    dtypes = {value.dtype for value in op.tensors}
    return op.inputs[0] if len(dtypes) == 2 and dtypes <= set(FLOATS) else None


class Chains:
    """Operators that touch written memory are in no chain, since a kernel reads its inputs later."""

    def __init__(self, graph: RankGraph, context: Context, written: Collection[str]) -> None:
        self.context, self._graph = context, graph
        self._position = {id(op): at for at, op in enumerate(graph.ops)}
        self._outputs = {output.name for output in graph.outputs if isinstance(output, Value)}
        self._users: dict[str, list[Op]] = defaultdict(list)
        self._free: dict[int, Op] = {}
        for op in graph.ops:
            for name in {value.name for value in op.inputs}:
                self._users[name].append(op)
            is_pure = op.target.startswith("aten.") and not (
                op.has_side_effects or op.annotation or op.is_random
            )
            if is_pure and not op.gives_size and not any(value.name in written for value in op.tensors):
                self._free[id(op)] = op
        self._makers = {value.name: op for op in self._free.values() for value in op.results}
        self._inserted: dict[int, list[Op]] = defaultdict(list)
        self._removed: set[int] = set()

    def of_kind(self, *kinds: str) -> Iterator[Op]:
        return (op for op in list(self._free.values()) if op.kind in kinds and id(op) in self._free)

    def maker(self, value: Any) -> Op | None:
        op = self._makers.get(value.name) if isinstance(value, Value) else None
        return op if id(op) in self._free else None

    def users(self, value: Value) -> list[Op]:
        return self._users[value.name]

    def is_output(self, value: Value) -> bool:
        return value.name in self._outputs

    def only_user(self, value: Value) -> Op | None:
        users = self.users(value)
        return (
            users[0] if len(users) == 1 and id(users[0]) in self._free and not self.is_output(value) else None
        )

    def before_upcast(self, value: Value) -> tuple[Value, list[Op]]:
        op = self.maker(value)
        source = cast_source(op)
        return (source, [op]) if op and source and value.dtype == "float32" else (value, [])

    def after_cast(self, value: Value) -> tuple[Value, list[Op]]:
        op = self.only_user(value)
        return (op.results[0], [op]) if op and cast_source(op) else (value, [])

    def matches(self, arg: Any, pattern: Any, known: dict[str, Any] | None = None) -> Iterator[Match]:
        return Matcher(self.maker, self.before_upcast).matches(arg, pattern, known)

    def fuse(
        self,
        kernel: Kernel | None,
        ops: Sequence[Op],
        results: Sequence[Value],
        arguments: Sequence[Any],
        at_first: bool = False,
    ) -> bool:
        """Puts `kernel` where the last of the inputs is read, unless a result is needed before that.

        Values from within the chain that something else uses are still computed as before. So a chain is
        fused whoever uses them, and ranks that compute the same value get the same bits.
        """
        if kernel is None:
            return False
        members = {id(op): op for op in sorted(ops, key=lambda op: self._position[id(op)])}
        made = {value.name for op in ops for value in op.results}
        reading = [self._position[id(op)] for op in ops if any(v.name not in made for v in op.inputs)]
        position = min(reading) if at_first else max(reading)
        if any(self._is_needed_by(position, value, members, results) for value in results):
            return False
        fused = self.context.checks.delegate(kernel, [*members.values()], results, arguments)
        self._put(position, [fused], results)
        return True

    def substitute(self, op: Op, ops: list[Op]) -> None:
        """`ops` give the results of `op`."""
        self._put(self._position[id(op)], ops, op.results)

    def rewritten(self) -> RankGraph:
        ops = [
            each
            for position, op in enumerate(self._graph.ops)
            for each in (*[op] * (id(op) not in self._removed), *self._inserted.get(position, ()))
        ]
        return replace(self._graph, ops=without_unused(ops, self._graph.outputs) if self._removed else ops)

    def _put(self, position: int, ops: list[Op], results: Sequence[Value]) -> None:
        self._inserted[position] += ops
        for maker in [self._makers[value.name] for value in results]:
            self._removed.add(id(maker))
            del self._free[id(maker)]

    def _is_needed_by(
        self, position: int, value: Value, members: Collection[int], results: Sequence[Value]
    ) -> bool:
        """Whether an operator that stays in the graph reads `value` at or before `position`."""

        def stays(op: Op) -> bool:
            return id(op) not in members or any(
                self.is_output(each) or any(map(stays, self.users(each)))
                for each in op.results
                if each not in results
            )

        return any(self._position[id(op)] <= position and stays(op) for op in self.users(value))
