"""Every architecture under every strategy on 2, 3 and 4 ranks. `make test` runs only a sample of these."""

import pytest

from tests.training import zoo
from tests.training.test_strategies import EVERY_WAY, check


@pytest.mark.parametrize(("strategy", "ranks"), EVERY_WAY)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_architecture_in_every_way(name, strategy, ranks):
    if (name, strategy) == ("resnet", "pipeline"):
        pytest.skip("a pipeline refuses batch norm in training mode")
    check(name, ranks, strategy=strategy)
