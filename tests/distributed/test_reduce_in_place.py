"""Which all-reduces may write over their operand."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from meshwright.distributed import thread_world
from meshwright.lowering.rank_graph import RankGraph, nested
from meshwright.lowering.reduce_in_place import reducing_in_place
from meshwright.sharding.op import Op, Value
from tests.helpers import on_ranks

X, TERM, VIEW, TOTAL, OTHER = (
    Value(name, (2, 2), "float32") for name in ("x", "term", "view", "total", "other")
)


def op(target, operand, result):
    return Op(target, {"self": operand}, (result,))


def reduce(operand):
    return Op("group.all_reduce", {"axis": 0, "tensor": operand}, (TOTAL,), has_side_effects=True)


MAKE, LOOK = op("aten.neg.default", X, TERM), op("aten.alias.default", TERM, VIEW)


@pytest.mark.parametrize(
    ("ops", "outputs", "overwrites"),
    [
        ([MAKE, reduce(TERM)], [], True),
        ([MAKE, LOOK, reduce(VIEW)], [], True),
        ([nested("local.recomputed", [MAKE, reduce(TERM)], [TOTAL])], [], True),
        ([reduce(X)], [], False),
        ([op("aten.alias.default", X, VIEW), reduce(VIEW)], [], False),
        ([MAKE, reduce(TERM)], [TERM], False),
        ([MAKE, LOOK, reduce(TERM)], [VIEW], False),
        ([MAKE, op("aten.sin.default", TERM, OTHER), reduce(TERM)], [OTHER], False),  # saved for backward
        ([op("aten.exp.default", X, TERM), reduce(TERM)], [], False),  # so is this result
        ([op("group.owe", X, TERM), reduce(TERM)], [], False),
        ([MAKE, nested("local.recomputed", [reduce(TERM)], [TOTAL])], [], False),
    ],
)
def test_only_an_operand_that_nothing_else_can_see(ops, outputs, overwrites):
    last = next(
        inner
        for each in reducing_in_place(RankGraph((X,), ops, (TOTAL, *outputs))).ops
        for inner in (each.get("body").ops if "body" in each.args else [each])
        if inner.target == "group.all_reduce"
    )
    assert last.get("overwrite", False) == overwrites


@pytest.fixture
def overwritten(monkeypatch):
    """Simulated ranks take the leave to overwrite, as real ones do."""
    calls, plain = [], thread_world._ThreadGroup.all_reduce

    def all_reduce(group, tensor, overwrite=False):
        calls.append(overwrite)
        return tensor.copy_(plain(group, tensor)) if overwrite else plain(group, tensor)

    monkeypatch.setattr(thread_world._ThreadGroup, "all_reduce", all_reduce)
    return calls


def perceptron():
    return nn.Sequential(nn.Linear(6, 64), nn.GELU(), nn.Linear(64, 6))


def test_every_sum_of_a_split_product_is_in_place(overwritten):
    plain, x = perceptron(), torch.randn(3, 6)
    shard = {"0.weight": ("ranks", None), "2.weight": (None, "ranks")}
    assert_close(on_ranks(2, plain, (x,), lambda model: model(x), shard=shard), [plain(x)] * 2)
    assert overwritten == [True] * 2


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_those_of_one_process(overwritten, typical_machine, recompute):
    plain, x = (
        nn.Sequential(*(nn.Sequential(*perceptron(), nn.Tanh()) for _ in range(3))),
        torch.randn(3, 6),
    )

    def gradient(model):
        given = x.clone().requires_grad_()
        model(given).square().sum().backward()
        return given.grad

    shard = {"*.0.weight": ("ranks", None), "*.2.weight": (None, "ranks")}
    results = on_ranks(
        2, plain, (x.clone().requires_grad_(),), gradient, train=True, recompute=recompute, shard=shard
    )
    assert_close(results, [gradient(plain)] * 2)
    assert overwritten.count(True) == 2 * (3 * (1 + recompute) + 1)  # the last is a bucket of gradients
