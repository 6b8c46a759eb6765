"""How capture works out the shapes of results: from earlier captures, by short cuts, and with fixed sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.capture import fake_operators, known_shapes
from meshwright.capture.call import Arguments, State
from meshwright.capture.model import capture
from meshwright.capture.trace import Setting
from meshwright.sharding.sizes import symbols
from tests.oracle import Net, X, assert_like_one_device, on_splits


def graph_of(body, *args):
    return capture(Net(body), Arguments(args, {}, State(), "cpu"), Setting(mw.Mesh(x=2)))


@pytest.fixture
def asked(monkeypatch):
    """The operators whose results torch has to work out, from an empty memory on."""
    operators, ask = [], fake_operators.fake_result
    monkeypatch.setattr(known_shapes, "_known", {})
    monkeypatch.setattr(fake_operators, "fake_result", lambda *args: operators.append(args[0]) or ask(*args))
    return operators


def test_a_second_capture_asks_torch_nothing(asked):
    def body(net, x):
        return x.softmax(0).T.cumsum(1)

    first = graph_of(body, X)
    assert asked
    asked.clear()
    assert graph_of(body, X) == first
    assert not asked


def test_a_condition_that_an_operator_adds_is_in_every_graph(asked):
    first, second = (graph_of(lambda net, x: x[:4] + x[:, :1].T[:, :4].T, X) for _ in range(2))
    assert first == second
    assert second.sizes_in([(5, 8)], []) is not None
    assert second.sizes_in([(3, 8)], []) is None


def test_what_one_model_assumes_does_not_hold_for_the_next(asked):
    graph_of(lambda net, x: x[:4].sum(1) if x.shape[0] > 4 else x, X)
    assert graph_of(lambda net, x: x[:4].sum(1), X).sizes_in([(3, 8)], []) is None


def test_the_default_dtype_is_not_remembered(asked):
    def dtype():
        return graph_of(lambda net, x: x.long() / 2, X).outputs[0].dtype

    assert dtype() == "float32"
    torch.set_default_dtype(torch.float64)
    try:
        assert dtype() == "float64"
    finally:
        torch.set_default_dtype(torch.float32)


QUICK = {
    "broadcast": lambda x: x * x[:, :1] + x[0, 0],
    "transposed": lambda x: x.transpose(0, 1).tanh(),
    "mixed orders": lambda x: x.transpose(1, 2) - x.transpose(1, 2).contiguous(),
    "expanded first": lambda x: x[:1].expand_as(x).permute(2, 0, 1) * x.permute(2, 0, 1),
    "with gaps": lambda x: x[..., ::2].neg(),
    "promoted": lambda x: (x > 0) * x.sum().double() + x.long() / 2,
    "merged": lambda x: x.exp().view(-1, x.shape[2]),
    "unmerged": lambda x: x.exp().flatten(0, 1).reshape(x.shape[0], -1, 1, x.shape[2]),
    "copied": lambda x: x.transpose(0, 1).reshape(-1, x.shape[2]),
    "normalized": lambda x: F.group_norm(
        F.layer_norm(x[:2, :2, :2].clone(), (2,), torch.ones(2)), 2, torch.ones(2)
    ),
    "linear": lambda x: F.linear(x.transpose(0, 1), x[0], x[0, :, 0]),
}


@pytest.mark.parametrize("name", QUICK)
def test_short_cuts_give_the_shapes_and_strides_of_real_tensors(name):
    x, seen = torch.randn(3, 5, 4), []

    def body(net, x):
        y = QUICK[name](x)
        return y, [*y.shape, *y.stride()], str(y.dtype)

    def script(model):
        results = [model(each) for each in (x, torch.randn(2, 3, 6))]
        seen.append([dtype for _, _, dtype in results])
        return [result[:2] for result in results]

    assert "as written" not in assert_like_one_device(lambda: Net(body), script, (x,))
    assert seen[0] == seen[1]


def test_a_write_through_a_remembered_view_reaches_its_own_base():
    def body(net, x):
        first, second, third = (net.both(x).detach() * factor for factor in (2, 3, 4))
        second.view(-1).mul_(2)
        torch.add(first, second, out=third)
        return first, second, third

    assert_like_one_device(lambda: Net(body))


class Windows(nn.Module):
    """Pads an image into windows and halves it, again and again, as a hierarchical transformer does."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for stage in self.stages:
            x = F.pad(x, (0, 0, 0, (3 - x.shape[2] % 3) % 3, 0, (3 - x.shape[1] % 3) % 3))
            batch, height, width, _ = x.shape
            windows = x.view(batch, height // 3, 3, width // 3, 3, 4).transpose(2, 3).reshape(-1, 9, 4)
            x = stage(windows).view(batch, height, width, 4)[:, ::2, ::2]
        return x


def test_sizes_whose_expressions_keep_growing_are_fixed_and_the_batch_is_not():
    images = [torch.randn(2, 20, 22, 4), torch.randn(3, 20, 22, 4), torch.randn(2, 17, 20, 4)]
    graph = capture(Windows(), Arguments(images[:1], {}, State(), "cpu"), Setting(mw.Mesh(x=2)))
    assert [graph.sizes_in([each.shape], []) is not None for each in images] == [True, True, False]
    assert_like_one_device(Windows, lambda model: [model(each) for each in images], images[:1])


def test_a_length_stays_symbolic_through_a_chain_of_convolutions():
    model = nn.Sequential(*(nn.Conv1d(2, 2, 3, stride=2) for _ in range(5)))
    graph = capture(model, Arguments([torch.ones(2, 2, 400)], {}, State(), "cpu"), Setting(mw.Mesh(x=2)))
    assert list(symbols(graph.outputs[0].shape[2]))


def test_a_grid_whose_sides_are_values_is_planned_with_the_examples_values():
    def body(net, x, grid):
        height, width = grid.tolist()
        places = torch.arange(height * width).view(height, width).T.flatten()
        return net.both(x + places[:, None])

    def script(model):
        return [model(X, torch.tensor([2, 3])), model(X[:4], torch.tensor([2, 2]))]

    notes = assert_like_one_device(lambda: Net(body), script, (X, torch.tensor([2, 3])))
    assert "each on its own: up, down" in notes
    assert "leave out" not in notes


def test_weights_that_are_normalized_or_resized_before_use_are_split():
    def body(net, x):
        standard = F.batch_norm(net.up.weight[None], None, None, training=True)[0]
        table = F.interpolate(net.table, size=6, mode="linear")[0].T
        return F.linear(x, standard) + table

    def make():
        return Net(body, table=nn.Parameter(torch.randn(1, 10, 4)))

    shapes = on_splits(
        make, lambda split, _: [mw.local(each).numel() for each in (split.up.weight, split.table)]
    )
    assert shapes == [[40, 20]] * 2
    assert_like_one_device(make)
