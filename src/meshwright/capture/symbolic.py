"""torch's symbolic sizes, and their translation into ours."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from meshwright import torch_compat
from meshwright.errors import CaptureError
from meshwright.sharding.sizes import Expr, Symbol, product

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FUNCTION_OF_CLASS = {
    sympy_class: function
    for function, classes in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "truediv": "IntTrueDiv FloatTrueDiv",
        "mod": "Mod PythonMod",
        "pow": "Pow PowByNatural FloatPow",
        "eq": "Equality",
        "ne": "Unequality",
        "lt": "StrictLessThan",
        "le": "LessThan",
        "gt": "StrictGreaterThan",
        "ge": "GreaterThan",
        "and": "And",
        "or": "Or",
        "negate": "Not",
        "where": "Where",
        "min": "Min",
        "max": "Max",
        "abs": "Abs",
        "int": "TruncToInt",
        "float": "ToFloat",
        "round": "RoundToInt RoundDecimal",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "log2": "OpaqueUnaryFn_log2",
    }.items()
    for sympy_class in classes.split()
}


_MOST_MENTIONS = 3


@functools.lru_cache(maxsize=1 << 12)
def _tangled(expr: sympy.Basic) -> frozenset[sympy.Symbol]:
    """One in a divisor weighs more: it is left there by a `view(-1, n)` that could not be simplified."""
    mentions = Counter[sympy.Symbol]()
    for node in sympy.preorder_traversal(expr):
        if node.is_Symbol:
            mentions[node] += 1
        elif _FUNCTION_OF_CLASS.get(type(node).__name__) == "floordiv":
            mentions.update(dict.fromkeys(node.args[1].free_symbols, _MOST_MENTIONS - 1))
    return frozenset(symbol for symbol, count in mentions.items() if count > _MOST_MENTIONS)


class Symbols:
    """The sizes of one capture. Those of 0 and 1 stay fixed, because operators treat them specially."""

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed
        self.env = ShapeEnv(duck_shape=False)
        self.sizes: dict[int, int] = {}
        self._by_role: dict[tuple[int, Hashable], Any] = {}
        self.of_arguments: dict[sympy.Symbol, int] = {}
        """With their values in the captured call."""
        self._of_expr: dict[sympy.Basic, Any] = {}
        self._ours: dict[sympy.Symbol, Symbol] = {}
        self._translated: dict[Hashable, Any] = {}

    def of_argument(self, size: int, role: Hashable) -> Any:
        """Equal sizes in the same role share a symbol, so that the layers of a cache look alike."""
        if size < 2 or self._fixed:
            return size
        if (size, role) not in self._by_role:
            source = torch_compat.size_source(f"size{len(self._by_role)}")
            symbol = self.env.create_symbol(size, source, DimDynamic.DYNAMIC)
            self.of_arguments[symbol] = size
            self.sizes[self.name(symbol).number] = size
            self._by_role[size, role] = self.env.create_symintnode(symbol, hint=size, source=source)
        return self._by_role[size, role]

    def plain(self, size: Any) -> Any:
        """A number, or an expression that `size_of` turns back into a size."""
        if type(size) is int:
            return size
        expr = size.node.expr if self.env.replacements else torch_compat.expression_of(size)
        if expr.is_Integer:
            return int(expr)
        self._of_expr[expr] = size
        return expr

    def size_of(self, plain: Any) -> Any:
        """The expression may also be from another capture, if it has only symbols of the arguments."""
        if type(plain) is int:
            return plain
        if plain not in self._of_expr:
            value = int(plain.xreplace(self.of_arguments))
            self._of_expr[plain] = self.env.create_symintnode(plain, hint=value)
        return self._of_expr[plain]

    def name(self, symbol: sympy.Symbol) -> Symbol:
        return self._ours.setdefault(symbol, Symbol(len(self._ours)))

    def unnamed(self, size: Any) -> sympy.Symbol | None:
        """The new symbol that `size` is, if an operator has just made it up from a tensor's values."""
        expr = torch_compat.expression_of(size) if isinstance(size, SYMBOLIC) else None
        return expr if isinstance(expr, sympy.Symbol) and expr not in self._ours else None

    def as_given(self, size: Any) -> Symbol | int:
        """The symbol that was made for an argument's size."""
        return self._ours[torch_compat.expression_of(size)] if isinstance(size, torch.SymInt) else int(size)

    def translate(self, size: Any) -> Any:
        """In terms of what is known so far about the sizes that the model fixes or equates."""
        if not isinstance(size, SYMBOLIC):
            return size
        key = (torch_compat.expression_of(size), len(self.env.replacements))
        if key not in self._translated:
            settled = self._settle(torch_compat.expression_of(size))
            is_sum = isinstance(size, torch.SymInt) and settled.is_Add
            self._translated[key] = self._convert(sympy.factor(settled) if is_sum else settled)
        return self._translated[key]

    def fix_constrained(self) -> None:
        """Sizes count as fixed if their product must be, or be a multiple of, a given number.

        That is the case before `x.view(-1, 784)`, whose factors could not be told apart otherwise. The batch
        goes last, since fixing the others usually settles the matter.
        """
        equations = [guard.expr for guard in self.env.guards if isinstance(guard.expr, sympy.Eq)]
        for (_, role), size in sorted(self._by_role.items(), key=lambda item: item[0][1] == 0):
            for equation in equations if role != "counter" else ():
                left, right = self.env.replace(equation.lhs), self.env.replace(equation.rhs)
                if type(left).__name__ in ("Mod", "PythonMod") and len(equation.free_symbols) > 1:
                    left, right = left.args
                elif right != 0:
                    left, right = sorted(sympy.fraction(left / right), key=lambda side: side.is_Number)
                if (
                    right.is_Number
                    and (left.is_Mul or left.is_Symbol)
                    and torch_compat.expression_of(size) in left.free_symbols
                ):
                    int(size)

    def multiplies_values(self, shape: Iterable[Any]) -> bool:
        """Whether a size is a product of several that come from a tensor's values, as a grid's area is."""
        sizes = (torch_compat.expression_of(size) for size in shape if isinstance(size, torch.SymInt))
        return any(size.is_Mul and len(size.free_symbols - self.of_arguments.keys()) > 1 for size in sizes)

    def untangle(self, shape: Iterable[Any]) -> None:
        """Fixes the symbols that occur many times in one size, as after an image is padded into windows.

        Each such step doubles the expression, and torch simplifies it anew for every question about it.
        """
        for size in shape:
            if isinstance(size, torch.SymInt) and _tangled(torch_compat.expression_of(size)):
                self.fix_constrained()
                for (_, role), given in sorted(self._by_role.items(), key=lambda item: item[0][1] == 0):
                    if role != "counter" and torch_compat.expression_of(given) in _tangled(size.node.expr):
                        int(given)

    def guards(self) -> tuple[Expr, ...]:
        """Conditions on the arguments' sizes as they came, before any was replaced by another."""
        conditions = [guard.expr for guard in self.env.guards]
        conditions += [
            check.expr for checks in self.env.deferred_runtime_asserts.values() for check in checks
        ]
        for symbol in self.of_arguments:
            conditions.append(sympy.Ge(symbol, 2, evaluate=False))
            if symbol in self.env.replacements:
                conditions.append(sympy.Eq(symbol, self.env.replacements[symbol], evaluate=False))
        known = set(self.of_arguments)
        kept = [each for each in conditions if each.free_symbols and each.free_symbols <= known]
        return tuple(dict.fromkeys(map(self._convert, kept)))

    def _settle(self, expr: sympy.Basic) -> sympy.Basic:
        settled = self.env.replace(expr)
        return settled if settled.free_symbols <= self._ours.keys() else expr

    def _convert(self, expr: Any) -> Any:
        if expr in self._ours:
            return self._ours[expr]
        if expr is sympy.true or expr is sympy.false:
            return bool(expr)
        if expr.is_Number:
            return int(expr) if expr.is_Integer else float(expr)
        function = _FUNCTION_OF_CLASS.get(type(expr).__name__)
        if function is None:
            raise CaptureError(f"The model computes a size in a way that a graph cannot hold: {expr}.")
        if function == "pow" and expr.args[1].is_Integer and expr.args[1] > 0 and expr.is_integer:
            return product(*[self._convert(expr.args[0])] * int(expr.args[1]))
        args = tuple(map(self._convert, expr.args))
        if function == "mul" and not any(isinstance(arg, float) for arg in args):
            return product(*args)
        return Expr(function, args)
