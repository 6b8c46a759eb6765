"""Flags and names that a script changes back and forth between calls."""

from unittest import mock

import pytest
import torch

from meshwright.distributed.thread_world import run_ranks
from meshwright.planning.planner import Planner
from meshwright.runtime.parallelize import parallelize_in

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


class Switched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.is_on, self.active = torch.nn.Linear(8, 8), True, ["a"]

    def forward(self, x):
        return self.layer(x) * (1 + self.is_on) + len(self.active[0])


def run(positions, is_on_all_ranks=True):
    plain = Switched()
    expected = [plain.layer(X) * (1 + is_on) + len(name) for is_on, name in positions]

    def work(world):
        model = parallelize_in(world, plain, (X,), {}, None, None, {"strategy": "tensor"})
        for (is_on, name), wanted in zip(positions, expected, strict=True):
            if is_on_all_ranks or world.rank == 0:
                model.is_on, model.active = is_on, [name]
            torch.testing.assert_close(model(X), wanted)

    with mock.patch.object(Planner, "follow", autospec=True, side_effect=Planner.follow) as captures:
        run_ranks(2, work)
    return captures.call_count


@pytest.mark.parametrize("is_on_all_ranks", [True, False])
def test_each_position_keeps_its_programs(is_on_all_ranks):
    assert run([(True, "a"), (False, "a"), (True, "bb")] * 5, is_on_all_ranks) <= 4


def test_a_name_that_never_repeats_is_not_captured_for_ever():
    with pytest.warns(UserWarning, match="keeps changing"):
        assert run([(True, "a" * length) for length in range(1, 30)]) < 20
