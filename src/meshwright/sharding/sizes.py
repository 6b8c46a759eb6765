"""Sizes that may depend on the call, such as a batch size or a sequence length.

An `Expr` is data. It is computed by `evaluate` or spelled by `spell`, both from one fixed table of
functions, so a stored graph never holds text that is run.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import msgspec

_REMEMBERED = 1 << 14
"""Every layer of a model asks the same questions about the same sizes."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "floordiv": operator.floordiv,
    "truediv": operator.truediv,
    "mod": operator.mod,
    "pow": operator.pow,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "negate": operator.not_,
    "where": lambda condition, then, otherwise: then if condition else otherwise,
    "same": lambda value: value,
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "float": float,
    "round": round,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": math.sqrt,
    "log2": math.log2,
}
_INFIX = {"add": "+", "mul": "*", "floordiv": "//", "truediv": "/", "mod": "%", "and": "and", "or": "or"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Symbol(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """A size that is read from a call's arguments, or from the result of an operator."""

    number: int

    def __repr__(self) -> str:
        return f"s{int(self.number)}"


class Expr(msgspec.Struct, frozen=True, tag=True, array_like=True, cache_hash=True):
    function: str
    args: tuple[Expr | Symbol | bool | int | float, ...]

    def __repr__(self) -> str:
        return spell(self)


Size: TypeAlias = int | Symbol | Expr
Scalar: TypeAlias = Size | bool | float
Shape: TypeAlias = tuple[Size, ...]
Sizes: TypeAlias = Mapping[int, int]
"""The value of each symbol, by its number."""


def evaluate(size: Scalar, sizes: Sizes) -> Any:
    if isinstance(size, Symbol):
        return sizes[size.number]
    if isinstance(size, Expr):
        return FUNCTIONS[size.function](*(evaluate(arg, sizes) for arg in size.args))
    return size


def spell(size: Scalar) -> str:
    """Python source for `size`, in a scope that holds `FUNCTIONS` and the symbols."""
    if isinstance(size, Expr):
        if size.function not in FUNCTIONS:
            raise ValueError(f"unknown function of sizes: {size.function!r}")
        args = [spell(arg) for arg in size.args]
        if size.function in _INFIX:
            return "(" + f" {_INFIX[size.function]} ".join(args) + ")"
        return f"{size.function}({', '.join(args)})"
    if isinstance(size, float) and not math.isfinite(size):
        return f"float('{size}')"
    return repr(size)


def symbols(size: object) -> Iterator[Symbol]:
    if isinstance(size, Symbol):
        yield size
    elif isinstance(size, Expr):
        for arg in size.args:
            yield from symbols(arg)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def product(*sizes: Size) -> Size:
    """The product in one canonical form, so that equal products compare equal."""
    coefficient, atoms = 1, Counter[Any]()
    for size in sizes:
        if isinstance(size, int):
            coefficient *= size
        else:
            its_coefficient, its_atoms = factorize(size)
            coefficient *= its_coefficient
            atoms += its_atoms
    return _assemble(coefficient, atoms)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless that is whole for every call."""
    (a, a_atoms), (b, b_atoms) = factorize(size), factorize(divisor)
    if b == 0 or a % b or b_atoms - a_atoms:
        return None
    return _assemble(a // b, a_atoms - b_atoms)


@functools.lru_cache(maxsize=_REMEMBERED, typed=True)
def common_divisor(first: Size, second: Size) -> Size:
    (a, a_atoms), (b, b_atoms) = factorize(first), factorize(second)
    return _assemble(math.gcd(a, b), a_atoms & b_atoms)


def apply(function: str, *args: Size) -> Size:
    """One of `FUNCTIONS`, computed now if its arguments are known."""
    if all(isinstance(arg, int) for arg in args):
        return int(FUNCTIONS[function](*args))
    return Expr(function, args)


def factorize(size: Size) -> tuple[int, Counter[Any]]:
    factors = size.args if isinstance(size, Expr) and size.function == "mul" else (size,)
    coefficient = math.prod(factor for factor in factors if isinstance(factor, int))
    return coefficient, Counter(factor for factor in factors if not isinstance(factor, int))


def _assemble(coefficient: int, atoms: Counter[Any]) -> Size:
    if coefficient == 0 or not atoms:
        return coefficient
    factors: list[Size] = sorted(atoms.elements(), key=repr)
    if coefficient != 1:
        factors.insert(0, coefficient)
    return factors[0] if len(factors) == 1 else Expr("mul", tuple(factors))
