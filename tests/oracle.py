"""Runs one script on the unsplit model and on the split one, and compares what it returns."""

import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """Two layers, any further attributes, and `body(self, *args)` as forward."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(8, 10), nn.Linear(10, 8), body
        for name, value in attributes.items():
            setattr(self, name, value)

    def both(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs) if self.body else self.both(*args)


def is_split(model):
    return hasattr(model, "_meshwright")


def weights_of(model):
    return {name: mw.whole(each).detach().clone() for name, each in model.named_parameters()}


def thrice(model):
    return [model(X) for _ in range(3)]


def trained(model, *args, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(*(args or [X])).square().mean().backward()
        optimizer.step()
    return weights_of(model)


def on_splits(make, script, args=(X,), ranks=2, mesh=None, **options):
    """What `script(split, original)` returns on each rank, of which each makes its own model."""

    def work(world):
        torch.manual_seed(0)
        original = make()
        split = parallelize_in(world, original, args, {}, mesh, None, {"strategy": "tensor"} | options)
        torch.manual_seed(5)
        return script(split, original)

    return run_ranks(mesh.size if mesh else ranks, work)


def assert_like_one_device(make, script=thrice, args=(X,), **options):
    """Returns the notes of the plan afterwards, which name what ran as written."""
    torch.manual_seed(0)
    model = make()
    torch.manual_seed(5)
    expected = script(model)
    results = on_splits(make, lambda split, _: (script(split), mw.plan_of(split)), args, **options)
    for result, _ in results:
        assert_close(result, expected, atol=2e-5, rtol=1e-4)
    return "\n".join(results[0][1].summary().notes)
