"""Rules for users' own operators."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from meshwright import torch_compat
from meshwright.errors import ShardingError
from meshwright.sharding.op import Op, Value, resolve
from meshwright.sharding.rule import Rule, from_equation
from meshwright.sharding.rules.registry import RULES

USERS_RULES: dict[str, tuple[str | Callable[..., str], str | None]] = {}
"""What was registered, for the keys of cached plans."""


def register_rule(op: Any, rule: str | Callable[..., str], *, summed: str | None = None) -> None:
    """State how an operator's dims relate: `register_rule(my_mm, "m k, k n -> m n", summed="k")`.

    The text has one operand per tensor argument and result. `...` stands for dims that broadcast, `_` for a
    dim that must stay whole, and `(h d)` for a dim made of two. A name that no result has stays whole, unless
    it is `summed`: then the operator must be a sum over it. `rule` may also be a function that makes the text
    from the shapes of the tensor arguments. An operator that writes in place is split only along names that
    every tensor that it writes to has.
    """
    name = op if isinstance(op, str) else torch_compat.qualified_name(op)
    name = name.replace("::", ".").removeprefix("torch.ops.").removesuffix(".default")
    if not re.fullmatch(r"\w+(\.\w+){1,2}", name):
        raise ShardingError(
            f"register_rule: {op!r} is not an operator. Define one with torch.library.custom_op."
        )
    if isinstance(rule, str):
        _check(name, rule, summed)

    def make(called: Op) -> Rule:
        text = rule if isinstance(rule, str) else rule(*(value.shape for value in called.inputs))
        _check(name, text, summed)
        text = _without_absent(text, called)
        operands, results = (side.count(",") + bool(side.strip()) for side in text.split("->"))
        # The operand of a tensor without dims is empty.
        operands, results = max(operands, 1), max(results, min(len(called.results), 1))
        if operands != len(called.inputs) or results != len(called.results):
            raise ShardingError(
                f"{name} ({called.line}) takes {len(called.inputs)} tensors and returns "
                f"{len(called.results)}, but its rule is {text!r}. Give one operand for each."
            )
        return from_equation(called, text, summed=summed or "")

    RULES[name], USERS_RULES[name] = make, (rule, summed)


def _without_absent(text: str, called: Op) -> str:
    """Drops the operands of the optional tensors that this call leaves out."""
    inputs, results = text.split("->")
    given = []
    for argument in torch_compat.schema_of(resolve(called.target)).arguments:
        if "Tensor" in str(argument.type):
            value = called.get(argument.name)
            given += [isinstance(each, Value) for each in (value if isinstance(value, tuple) else (value,))]
    operands = inputs.split(",")
    return (
        ",".join(itertools.compress(operands, given)) + "->" + results
        if len(operands) == len(given)
        else text
    )


def _check(name: str, text: str, summed: str | None) -> None:
    sides = text.split("->")
    if len(sides) != 2 or not re.fullmatch(r"(\s|,|\w|\.\.\.|\([\w\s]+\))*", "".join(sides)):
        raise ShardingError(
            f"register_rule: {text!r} is not a rule for {name}. Write it like 'm k, k n -> m n'."
        )
    inputs, results = (re.findall(r"\w+", side) for side in sides)
    for label in (summed or "").split():
        if label not in inputs or label in results:
            raise ShardingError(
                f"register_rule: the summed {label!r} must be in the inputs of {text!r} only."
            )
