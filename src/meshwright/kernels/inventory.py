"""The distinct kernels of some ranks' programs, and the operators that have none."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec
import torch

from meshwright import torch_compat
from meshwright.backends.inductor.dataflow import unnested
from meshwright.backends.inductor.partition import VIEWS
from meshwright.devices.ascend.formats import soc_family
from meshwright.errors import CaptureError
from meshwright.kernels.ascend import cube_operators, operators
from meshwright.kernels.ascend.emitter import NoKernel
from meshwright.kernels.descriptor import Kernel, Slot, Tensor
from meshwright.kernels.programs import RankProgram
from meshwright.kernels.targets import Target
from meshwright.planning.ascend_nz import kept_as_nz
from meshwright.sharding.op import Complex, Constant, Items, Op, Value, resolve
from meshwright.sharding.sizes import Expr, Sizes, Symbol, evaluate

T = TypeVar("T")

_COMMUNICATION = ("group.", "local.enter", "local.await_sums")


@dataclass
class Use(Generic[T]):
    what: T
    count: int = 0
    """Calls in one step, over all ranks."""
    ranks: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Missing:
    operator: str
    reason: str


@dataclass(frozen=True)
class Inventory:
    kernels: list[Use[Kernel]]
    """By operator, and then in the order of their first use."""
    missing: list[Use[Missing]]


def take_inventory(programs: Iterable[RankProgram], target: Target, weights_are_nz: bool) -> Inventory:
    uses: dict[str | Missing, Use[Any]] = {}
    translated: dict[bytes, list[Kernel] | list[Missing]] = {}
    for program in programs:
        nz = kept_as_nz(unnested(program.graph.ops), program.convertible) if weights_are_nz else frozenset()
        for op in unnested(program.graph.ops):
            if op.annotation or op.target.startswith(_COMMUNICATION):
                continue
            try:
                fixed = _at_sizes(op, program.sizes, nz)
                is_skipped = not all(evaluate(need, program.sizes) for need in op.needs)
            except KeyError:
                found: Any = [Missing(op.kind, "its sizes depend on a tensor's values")]
            else:
                if is_skipped or (fixed.results and all(0 in value.shape for value in fixed.results)):
                    continue
                key = msgspec.msgpack.encode(fixed)
                found = translated[key] = translated[key] if key in translated else _kernels(fixed, target)
            for each in found:
                use = uses.setdefault(each.name if isinstance(each, Kernel) else each, Use(each))
                use.count += 1
                use.ranks.add(program.rank)
    ordered = sorted(uses.values(), key=lambda use: use.what.operator)
    return Inventory(*([use for use in ordered if isinstance(use.what, kind)] for kind in (Kernel, Missing)))


def _at_sizes(op: Op, sizes: Sizes, nz: Collection[str]) -> Op:
    """Also without its names, so that it equals its counterparts in other layers and ranks."""

    def visit(arg: Any) -> Any:
        if isinstance(arg, Value):
            return Value(
                cube_operators.KEPT_AS_NZ * (arg.name in nz), tuple(map(visit, arg.shape)), arg.dtype
            )
        if isinstance(arg, Items):
            return Items(tuple(map(visit, arg.items)))
        return evaluate(arg, sizes) if isinstance(arg, Symbol | Expr) else arg

    return Op(op.target, {name: visit(arg) for name, arg in op.args.items()}, tuple(map(visit, op.results)))


def _kernels(op: Op, target: Target) -> list[Kernel] | list[Missing]:
    try:
        if target.kind == "ascend":
            return operators.translate(op, str(soc_family(target.soc)))
        _require_implementation(op, target.kind.upper())
    except NoKernel as error:
        return [Missing(op.kind, str(error))]
    return [] if op.kind in VIEWS else [_as_in_torch(op)]


def _require_implementation(op: Op, dispatch_key: str) -> None:
    if op.target.startswith("local."):
        return
    try:
        name = resolve(op.target).name()
    except CaptureError:
        raise NoKernel("its library is not loaded") from None
    can_tell = dispatch_key == "CPU" or torch.backends.cuda.is_built()
    if can_tell and not torch_compat.has_kernel(name, dispatch_key):
        raise NoKernel(f"it has no {dispatch_key} implementation")


def _as_in_torch(op: Op) -> Kernel:
    def tensor(value: Any, name: str = "", param_type: str = "required") -> Tensor | None:
        return value and Tensor.plain(value.shape, value.dtype, name=name, param_type=param_type)

    def plain(arg: Any) -> Any:
        if isinstance(arg, Items):
            return list(map(plain, arg.items))
        if isinstance(arg, Complex):
            return {"real": arg.real, "imag": arg.imag}
        return arg.name if isinstance(arg, Constant) else arg

    inputs: list[Slot] = []
    attributes = []
    for name, arg in op.args.items():
        if isinstance(arg, Value):
            inputs.append((tensor(arg, name),))
        elif isinstance(arg, Items) and any(isinstance(item, Value) for item in arg.items):
            inputs.append(tuple(tensor(item, name, "dynamic") for item in arg.items))
        elif arg is not None and name != "device":
            attributes.append((name, plain(arg)))
    outputs = tuple((tensor(value),) for value in op.results)
    return Kernel(op.target.removesuffix(".default"), tuple(inputs), outputs, tuple(attributes))
