"""Adam's fused kernel, which a split model on CPUs gets by default, against the plain model's loop."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from tests.training.loop import assert_all_equal, train, training_on

BATCHES = [{"x": each} for each in torch.randn(4, 6, 3, 5, 5, generator=torch.Generator().manual_seed(0))]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(18, 7), nn.Tanh(), nn.Linear(7, 2)
        )

    def forward(self, x):
        return self.layers(x).square().mean()


@pytest.fixture
def fused_steps(monkeypatch):
    calls = []
    for name in ("_fused_adam_", "_fused_adamw_"):
        kernel = getattr(torch, name)
        monkeypatch.setattr(torch, name, lambda *args, run=kernel, **kw: calls.append(1) or run(*args, **kw))
    return calls


def adam(model, kind=torch.optim.AdamW, **options):
    return kind(model.parameters(), **{"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1} | options)


@pytest.mark.parametrize(
    ("strategy", "options", "is_fused"),
    [
        ("tensor", {}, True),
        ("fsdp", {"kind": torch.optim.Adam, "amsgrad": True, "maximize": True}, True),
        ("data", {}, True),
        ("tensor", {"fused": False}, False),
        ("tensor", {"foreach": False}, False),
        ("data", {"lr": torch.tensor(1e-2)}, False),
    ],
    ids=str,
)
def test_it_trains_alike_and_keeps_the_users_settings(fused_steps, strategy, options, is_fused):
    def work(model):
        optimizer = adam(model, **options)
        result = train(model, BATCHES, optimizer)
        assert optimizer.param_groups[0]["fused"] is options.get("fused")
        return result

    results = training_on(3, Net(), BATCHES[0], work, strategy=strategy)
    assert len(fused_steps) == 3 * len(BATCHES) * is_fused
    fused_steps.clear()
    assert_all_equal(results, work(Net()))
    assert not fused_steps


def test_gradients_and_moments_may_lie_otherwise_than_their_weights(fused_steps):
    def turned(tensor):
        return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor

    def work(model):
        model.layers[0].weight.data = model.layers[0].weight.data.to(memory_format=torch.channels_last)
        optimizer = adam(model)

        def closure(batch):
            optimizer.zero_grad()
            model(**batch).backward()
            for each in model.parameters():
                each.grad = turned(each.grad)

        for batch in BATCHES:
            optimizer.step(lambda batch=batch: closure(batch))
            for state in optimizer.state.values():
                state["exp_avg"] = turned(state["exp_avg"])
        return copy.deepcopy(list(model.parameters()))

    assert_close(training_on(1, Net(), BATCHES[0], work), [work(Net())])
    assert len(fused_steps) == len(BATCHES)


def test_a_graph_from_before_the_step_is_refused():
    def work(model):
        loss, optimizer = model(**BATCHES[0]), adam(model)
        loss.backward(retain_graph=True)
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    training_on(1, Net(), BATCHES[0], work)


def test_a_sparse_gradient_gets_torchs_message():
    def work(model):
        mw.forward_backward(model, **BATCHES[0])
        weight, optimizer = model.layers[2].weight, adam(model)
        weight.grad = weight.grad.to_sparse()
        with pytest.raises(RuntimeError, match="consider SparseAdam"):
            optimizer.step()
        assert optimizer.param_groups[0]["fused"] is None

    training_on(1, Net(), BATCHES[0], work)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_weight_that_is_listed_twice_gets_the_loops_two_steps():
    def work(model):
        twice = [*model.parameters(), model.layers[2].weight]
        return train(model, BATCHES, torch.optim.AdamW(twice, lr=1e-2, eps=1e-3))

    assert_all_equal(training_on(2, Net(), BATCHES[0], work, strategy="tensor"), work(Net()))


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_what_is_saved_after_an_interrupted_step_has_the_users_settings(tmp_path, monkeypatch, is_checkpoint):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def work(model):
        mw.forward_backward(model, **BATCHES[0])
        optimizer, resumed = adam(model), adam(model)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        if is_checkpoint:
            mw.save(tmp_path, model, optimizer)
            mw.load(tmp_path, model, resumed)
        else:
            resumed.load_state_dict(optimizer.state_dict())
        return resumed.param_groups[0]["fused"]

    monkeypatch.setattr(torch, "_fused_adamw_", interrupt)
    assert training_on(1, Net(), BATCHES[0], work) == [None]
