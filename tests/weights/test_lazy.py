import copy

import pytest
import torch

from meshwright.weights.lazy import fill_lazily, source_of
from meshwright.weights.sources import Computed

VALUES = torch.arange(6.0).reshape(2, 3)


@pytest.fixture
def layer():
    layer = torch.nn.Linear(3, 2, bias=False, device="meta")
    fill_lazily(layer, {"weight": Computed((2, 3), torch.float32, lambda: VALUES)})
    return layer


def test_nothing_is_read_to_describe_move_freeze_or_copy_it(layer):
    torch.optim.AdamW(layer.to("cpu").float().requires_grad_(False).parameters()).zero_grad()
    twin, state = copy.deepcopy(layer), layer.state_dict()
    assert state["weight"].shape == twin.weight.shape == (2, 3)
    assert all(map(source_of, (layer.weight, twin.weight, state["weight"])))
    assert torch.equal(twin.weight, VALUES)
    assert source_of(layer.weight)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.state_dict()["weight"].mul_(2),
        lambda layer: layer.weight.detach().detach()[:].mul_(2),
        lambda layer: layer.load_state_dict({"weight": 2 * VALUES}),
        lambda layer: layer.double().weight.data.mul_(2),
    ],
)
def test_a_write_is_kept(layer, write):
    weight = layer.weight
    write(layer)
    assert layer.weight is weight
    assert type(weight) is torch.nn.Parameter
    assert torch.equal(weight.float(), 2 * VALUES)
