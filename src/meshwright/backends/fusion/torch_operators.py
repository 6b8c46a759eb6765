"""Replaces chains of small operators by the one that torch has for them, to save calls and memory.

A chain is recognised from its last operator, whoever else uses its other results. So ranks that compute the
same value compute it in the same way, and get the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from meshwright.backends.fusion.chains import FLOATS
from meshwright.backends.fusion.patterns import Matcher
from meshwright.capture.cleanup import without_unused
from meshwright.lowering.codegen import register_intrinsic
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Items, Op, Value

_WIDE = ("float32", "float64")
"""A fused operator rounds once where the chain rounds at each step, which narrow floats would show."""

_RMS_NORM = (
    "mul.Tensor",
    "x",
    ("rsqrt.default", ("add.Tensor", ("mean.dim", ("pow.Tensor_Scalar", "x", 2), "dims", True), "eps")),
)
_CUBIC = ("add.Tensor", "x", ("mul.Tensor", ("pow.Tensor_Scalar", "x", 3), 0.044715))
_TANH = ("tanh.default", ("mul.Tensor", _CUBIC, math.sqrt(2 / math.pi)))
_GELU = ("mul.Tensor", ("mul.Tensor", "x", 0.5), ("add.Tensor", _TANH, 1))
_ROTATION = ("add.Tensor", ("mul.Tensor", "x", "cos"), ("mul.Tensor", "turned", "sin"))


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


ROTATE = register_intrinsic("rotate", _rotate)


def fused(graph: RankGraph, interpreted_except: Collection[str] | None = None) -> RankGraph:
    """A graph that writes in place stays as it is, since fusing reads some values later.

    For the CPU's interpreter, `interpreted_except` names the written values, and only their chains stay. That
    computes in float32 anyway, and has an instruction for rotary embeddings.
    """
    if interpreted_except is None and any(op.writes for op in graph.ops):
        return graph
    fuser = _Fuser({each.name for each in graph.outputs if isinstance(each, Value)}, interpreted_except)
    for op in graph.ops:
        fuser.add(op)
    return RankGraph(graph.inputs, without_unused(fuser.ops, graph.outputs), graph.outputs)


class _Fuser:
    def __init__(self, outputs: set[str], interpreted_except: Collection[str] | None) -> None:
        self.ops: list[Op] = []
        self._outputs, self._written = outputs, interpreted_except or ()
        self._is_interpreted = interpreted_except is not None
        self._makers: dict[str, Op] = {}
        self._matcher = Matcher(lambda value: self._makers.get(value.name))
        self._same: dict[str, Value] = {}
        self._signed: dict[Value, Value] = {}

    def add(self, op: Op) -> None:
        op = op.map_inputs(lambda value: self._same.get(value.name, value))
        if any(value.name in self._written for value in op.tensors):
            self.ops.append(op)
            return
        if isinstance(body := op.get("body"), RankGraph) and op.target != "local.delegated":
            op = op.replace(args={**op.args, "body": fused(body)})
        elif (
            op.target.startswith("aten.")
            and not (op.has_side_effects or op.annotation)
            and len(op.results) == 1
        ):
            rewrites: list[Callable[[Op], Op | None]] = [
                self._view,
                self._rms_norm,
                self._gelu,
                self._rotation,
            ]
            op = next(filter(None, (rewrite(op) for rewrite in rewrites)), op)
            is_same = op.kind == "aten.reshape" and not op.needs and op.inputs[0].shape == op.results[0].shape
            if is_same and op.results[0].name not in self._outputs:
                self._same[op.results[0].name] = op.inputs[0]
                return
        self.ops.append(op)
        self._makers.update((value.name, op) for value in op.results)

    def _view(self, op: Op) -> Op | None:
        """Moving dims of size 1 is a reshape, and reshapes in a row are one."""
        if op.kind not in ("aten.permute", "aten.reshape") or op.needs:
            return None
        source = op.inputs[0]
        order = [dim % source.ndim for dim in op.get("dims", ()) if source.shape[dim] != 1]
        if order != sorted(order):
            return None
        maker = self._makers.get(source.name)
        if maker and maker.kind == "aten.reshape" and not (maker.needs or maker.has_side_effects):
            source = maker.inputs[0]
        return op.replace(
            target="aten.reshape.default", args={"self": source, "shape": Items(op.results[0].shape)}
        )

    def _rms_norm(self, op: Op) -> Op | None:
        found = self._match(op, _RMS_NORM)
        if (
            not found
            or not isinstance(found["eps"], float)
            or found["dims"] not in (Items((-1,)), Items((found["x"].ndim - 1,)))
        ):
            return None
        args = {"input": found["x"], "normalized_shape": Items(found["x"].shape[-1:]), "eps": found["eps"]}
        return op.replace(target="aten.rms_norm.default", args=args)

    def _gelu(self, op: Op) -> Op | None:
        found = self._match(op, _GELU)
        return (
            op.replace(target="aten.gelu.default", args={"self": found["x"], "approximate": "tanh"})
            if found
            else None
        )

    def _rotation(self, op: Op) -> Op | None:
        """Rotary embeddings: a roll swaps the halves, and the sign goes to the sines, which layers share."""
        found = self._match(op, _ROTATION, self._is_rotation)
        if not found:
            return None
        x, sin = found["x"], found["sin"]
        if self._is_interpreted:
            return op.replace(target=ROTATE, args={name: found[name] for name in ("x", "cos", "sin")})
        half = x.shape[-1] // 2

        def emit(target: str, like: Value, suffix: str, /, needs: Any = op.needs, **args: Any) -> Value:
            result = Value(f"{op.results[0].name}:{suffix}", like.shape, like.dtype)
            self.ops.append(op.replace(target=f"aten.{target}", args=args, outputs=(result,), needs=needs))
            return result

        if sin not in self._signed:
            part = Value("", (*sin.shape[:-1], half), sin.dtype)
            first, second = (
                emit("narrow.default", part, f"half{n}", (), self=sin, dim=-1, start=n, length=half)
                for n in (0, half)
            )
            negated = emit("neg.default", part, "negated", (), self=first)
            self._signed[sin] = emit(
                "cat.default", sin, "signed", (), tensors=Items((negated, second)), dim=-1
            )
        straight = emit("mul.Tensor", op.results[0], "straight", self=x, other=found["cos"])
        rolled = emit("roll.default", x, "rolled", self=x, shifts=Items((half,)), dims=Items((-1,)))
        args = {"self": straight, "tensor1": rolled, "tensor2": self._signed[sin]}
        return op.replace(target="aten.addcmul.default", args=args)

    def _is_rotation(self, found: dict[str, Any]) -> bool:
        """Whether `turned` is `cat((-second, first), -1)` of the equal halves of `x`."""
        if not all(isinstance(each, Value) for each in found.values()):
            return False
        x, cat = found["x"], self._makers.get(found["turned"].name)
        if (
            not cat
            or cat.kind != "aten.cat"
            or len(cat.inputs) != 2
            or cat.get("dim", 0) not in (-1, x.ndim - 1)
        ):
            return False
        negation, split = (self._makers.get(each.name) for each in cat.inputs)
        return bool(
            negation
            and negation.kind == "aten.neg"
            and split
            and split.kind == "aten.split_with_sizes"
            and (split.inputs, split.results) == ((x,), (cat.inputs[1], negation.inputs[0]))
            and split.get("dim", 0) in (-1, x.ndim - 1)
            and isinstance(x.shape[-1], int)
            and split.results[0].shape == split.results[1].shape
            and found["sin"].shape[-1:] == x.shape[-1:]
        )

    def _match(
        self, op: Op, pattern: Any, accepts: Callable[[dict[str, Any]], bool] = bool
    ) -> dict[str, Any] | None:
        """The names of the pattern, if the chain has one wide dtype and its result has the shape of `x`."""
        result = op.results[0]
        if result.dtype not in _WIDE and not (self._is_interpreted and result.dtype in FLOATS):
            return None
        for names, ops in self._matcher.matches_of(op, pattern, {}):
            is_uniform = all(
                each.needs == op.needs and all(value.dtype == result.dtype for value in each.inputs)
                for each in ops
            )
            if is_uniform and getattr(names["x"], "shape", None) == result.shape and accepts(names):
                return names
        return None
