"""Buffers are split like weights."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from tests.helpers import on_ranks
from tests.training.loop import assert_all_equal, train

X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0)).double()
MESH = mw.Mesh(tp=2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(8, 42), nn.Linear(42, 8)
        self.register_buffer("state", torch.randn(2, 42))
        self.register_buffer("scale", torch.rand(42))
        self.register_buffer("calls", torch.tensor(0))
        self.double()

    def forward(self, x, scramble=False):
        self.calls += 1
        hidden = self.up(x) * self.scale
        self.state[0].mul_(0.5).add_(hidden.mean(0))
        if scramble:  # no shard can do this
            self.state[:, :5].copy_(self.state[:, -5:].flip(0))
        return self.down(hidden * self.state.sum(0))

    def reset(self):
        self.state.zero_()

    def energy(self):
        return self.state.square().sum()


@torch.no_grad()
def steps(model):
    outputs = [model(X), model(X, scramble=True), model(X[:1]), model(X)]
    model.reset()
    return [*outputs, model(X)]


def test_a_written_buffer_is_split_where_that_saves_a_gather_and_a_small_constant_is_not():
    expected = steps(oracle := Recurrent())

    def work(split):
        assert (split.state.shape, split.scale.shape) == ((2, 14), (42,))
        assert_close(steps(split), expected)
        assert_close(mw.full_state_dict(split), dict(oracle.state_dict()))
        with pytest.raises(mw.MeshwrightError, match="holds only a shard"):
            split.energy()
        return mw.plan_of(split).summary()

    summary = on_ranks(3, Recurrent(), (X,), work)[0]
    assert [each.kind for each in summary.collectives] == ["all-reduce"]
    assert [each.bytes for each in summary.weights if each.name == "state"] == [(2 * 14 * 8,) * 3]
    assert summary.memory["weights"][0] == summary.param_bytes[0] + (2 * 14 + 42 + 1) * 8


@pytest.mark.parametrize("strategy", ["tensor", "data", "pipeline"])
@pytest.mark.parametrize("spec", [("tp", None), (None, None)])
def test_a_pin_holds_whatever_the_writes_need(strategy, spec):
    expected = steps(Recurrent())

    def work(split):
        assert (split.state.shape, split.scale.shape) == ((1 if spec[0] else 2, 42), (21,))
        assert_close(steps(split), expected)

    on_ranks(2, Recurrent(), (X,), work, MESH, strategy=strategy, shard={"state": spec, "scale": ("tp",)})


def test_a_large_table_is_split_to_fit():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.randn(1 << 16, 8))

        def forward(self, ids):
            return self.rows[ids]

    model, ids = Table(), torch.tensor([5, 60_000])
    results = on_ranks(2, model, (ids,), lambda split: (split(ids), split.rows.nbytes), memory="1.5MiB")
    assert_close(results, [(model(ids), 1 << 20)] * 2)


def test_a_checkpoint_moves_split_buffers_to_other_ranks(tmp_path):
    with torch.no_grad():
        (oracle := Recurrent())(X)
    expected = steps(oracle)

    def resume(split):
        mw.load(tmp_path, split)
        assert_close(steps(split), expected)

    on_ranks(3, Recurrent(), (X,), lambda split: (split(X), mw.save(tmp_path, split)))
    on_ranks(2, Recurrent(), (X,), resume, MESH, shard={"state": ("tp", None)})
    on_ranks(1, Recurrent(), (X,), resume)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.norm, self.down = nn.Linear(8, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 1)
        self.double()

    def forward(self, x):
        return self.down(self.norm(self.up(x)).tanh()).square().mean()


@pytest.mark.parametrize("strategy", ["tensor", "data"])
def test_running_statistics_follow_their_channels(strategy):
    batches, model = [{"x": X}, {"x": X[:2] * 2}], Normed()
    expected = train(oracle := copy.deepcopy(model), batches)

    def work(split):
        assert split.norm.running_var.shape == (3,)
        result = train(split, batches)
        assert_close(split.eval()(X), oracle.eval()(X))
        return result

    options = {"train": True, "strategy": strategy, "shard": {"norm.*": ("tp",)}}
    results = run_ranks(2, lambda w: work(parallelize_in(w, model, (), batches[0], MESH, None, options)))
    assert_all_equal(results, expected)
