"""Sharding rules, one file per family of operator. An operator without one runs replicated."""

from meshwright.sharding.op import Op
from meshwright.sharding.rule import Rule
from meshwright.sharding.rules import (
    attention,
    convolution,
    elementwise,
    indexing,
    losses,
    matmul,
    reductions,
    views,
)
from meshwright.sharding.rules.registry import RULES

__all__ = [
    "attention",
    "convolution",
    "has_rule",
    "indexing",
    "losses",
    "matmul",
    "reductions",
    "rule_for",
    "views",
]


def rule_for(op: Op) -> Rule:
    if op.pinned or op.gives_size or not op.inputs or not op.results:
        return Rule(op)
    if op.mark:
        return elementwise.elementwise(op, bytes_from=())
    if function := RULES.get(op.target) or RULES.get(op.kind):
        return function(op)
    return elementwise.elementwise(op) if elementwise.is_tagged_pointwise(op) else Rule(op)


def has_rule(op: Op) -> bool:
    known = op.mark or op.target in RULES or op.kind in RULES or elementwise.is_tagged_pointwise(op)
    return bool(known) and not op.pinned
