"""A cache in the model's code must not be left holding the fake tensors of a capture."""

import functools

import torch

from meshwright.capture import snapshot
from tests.oracle import Net, X, on_splits


def memoized(function):
    cached = functools.lru_cache(function)

    def wrapper(*args):
        return cached(*args)

    return wrapper


class Tables(Net):
    @memoized
    def ones(self):
        return torch.ones(8)

    @memoized
    def steps(self):
        return torch.arange(8)

    def forward(self, x):
        return self.both(x * self.ones() + self.steps())


def test_each_method_under_one_decorator_is_cleared(monkeypatch):
    """The methods of an installed library are only seen when they run."""
    monkeypatch.setattr(snapshot, "is_installed", lambda name: True)

    def script(split, original):
        torch.testing.assert_close(split(X), original(X))
        return type(split.ones()), type(split.steps())

    assert on_splits(Tables, script) == [(torch.Tensor, torch.Tensor)] * 2
