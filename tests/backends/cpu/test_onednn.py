"""Products through oneDNN, on any processor that has it, against torch's own."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from meshwright.backends.cpu import backend, onednn_linear, onednn_pass
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def shapes(monkeypatch):
    """Those that oneDNN was given. It gets even tiny products."""
    seen, product = set(), onednn_linear.onednn_linear
    monkeypatch.setattr(backend, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(onednn_linear, "_FEWEST_TERMS", 1)
    monkeypatch.setattr(onednn_pass, "NARROWEST", 1)
    monkeypatch.setattr(
        onednn_linear, "onednn_linear", lambda x, *rest: seen.add(x.shape) or product(x, *rest)
    )
    return seen


def strided(shape, draw):
    """With its dims in any order in memory, and sometimes with gaps."""
    order, step = draw.sample(range(len(shape)), len(shape)), draw.choice([1, 1, 1, 2])
    tensor = torch.randn(*(shape[dim] for dim in order), step)[..., 0]
    return tensor.permute([order.index(dim) for dim in range(len(shape))])


def test_values_and_gradients_of_any_layout(shapes):
    draw = random.Random(0)
    for _ in range(200):
        lead = [draw.choice([0, 1, 3, 8, 13]) for _ in range(draw.randrange(3))]
        inputs, outputs = (draw.choice([1, 7, 16, 70]) for _ in range(2))
        given = [strided(shape, draw) for shape in ((*lead, inputs), (outputs, inputs), (outputs,))]
        given = [each.requires_grad_(draw.random() < 0.7) for each in given[: draw.choice([2, 3])]]
        ours, theirs = onednn_linear.linear(*given).mul_(2), F.linear(*given) * 2
        assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        if learning := [each for each in given if each.requires_grad]:
            gradient = strided(ours.shape, draw)
            found, expected = (torch.autograd.grad(each, learning, gradient) for each in (ours, theirs))
            assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert len(shapes) > 20


def test_gradients_of_gradients(shapes):
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, 9, 6), (4, 6), (4,))]

    def second(linear):
        first = torch.autograd.grad(linear(*given).sin().sum(), given, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), given)

    assert_close(second(onednn_linear.linear), second(F.linear), rtol=1e-4, atol=1e-3)
    assert shapes


def test_many_lengths_make_few_shapes(shapes):
    for rows in range(5, 4097):
        onednn_linear.linear(torch.ones(rows, 2), torch.ones(3, 2))
    assert len(shapes) == 32


def test_torchs_switches_hold(shapes, monkeypatch):
    x = torch.ones(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert onednn_linear.linear(x, x).dtype == torch.bfloat16
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_close(onednn_linear.linear(x, x), 8 * x)
    assert not shapes


@pytest.mark.grid(every=3)
@pytest.mark.usefixtures("typical_machine")
@pytest.mark.parametrize(
    ("name", "strategy", "recompute"),
    [*itertools.product(["small"], ("fsdp", "tensor", "pipeline"), (False, True)), ("gpt2", "fsdp", False)],
)
def test_training_equals_one_process(shapes, name, strategy, recompute):
    batches, model = zoo.batches(name), zoo.build(name).float()
    results = training_on(
        3, model, batches[0], lambda m: train(m, batches), strategy=strategy, recompute=recompute
    )
    assert_all_equal(results, train(model, batches), tolerance=1e-4)
    assert shapes
