"""A model's own `generate` may use weights outside `forward`, as for a separator between images."""

import pytest

from meshwright.errors import ShardingError
from tests.oracle import Net, X, assert_like_one_device, on_splits


class Generating(Net):
    def prefix(self):
        return self.up.weight.sum(0)

    def generate(self, x):
        return self(x + self.prefix())


def test_generate_gathers_the_weights_that_it_uses():
    assert_like_one_device(Generating, lambda model: model.generate(X))


def test_other_methods_are_still_refused():
    with pytest.raises(ShardingError, match="only a shard"):
        on_splits(Generating, lambda split, _: (split.generate(X), split.prefix()))
