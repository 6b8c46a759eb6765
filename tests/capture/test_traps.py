"""What a graph would lose or freeze is preserved, captured again or refused."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from tests.helpers import on_ranks


class Net(nn.Module):
    """Two matrices to split, with `between(self, hidden)` in the middle."""

    def __init__(self, between=lambda self, hidden: hidden):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down, self.between, self.scale = nn.Linear(4, 10), nn.Linear(10, 3), between, 2.0

    def forward(self, x):
        return self.down(self.between(self, self.up(x)))


def inputs(*shapes):
    torch.manual_seed(1)
    return [torch.randn(*shape, 4) for shape in shapes]


def assert_same(model, calls, ranks=3):
    reference = copy.deepcopy(model)
    with torch.no_grad():
        expected = [reference(x.clone()) for x in calls]
    for results in on_ranks(ranks, model, (calls[0],), lambda split: [split(x.clone()) for x in calls]):
        assert_close(results, expected)


def write_through_view(self, hidden):
    part = hidden[..., 2:7]
    hidden.mul_(3)
    part += 1
    return hidden * part.sum(-1, keepdim=True)


def write_through_transposed_copy(self, hidden):
    turned = hidden.transpose(0, -1) * 2
    turned.transpose(0, -1).view(-1)[::3] = 0
    turned.reshape(-1).zero_()  # a copy, so this changes nothing
    return turned.transpose(0, -1)


def write_to_constant(self, hidden):
    weights = torch.tensor([1.0] * 10)
    weights[3:] += 1
    return hidden * weights


def write_to_equal_tensors(self, hidden):
    first, second = torch.zeros_like(hidden), torch.zeros_like(hidden)
    first[..., :4] = hidden[..., :4]
    return first - second + hidden.relu_()


def write_narrower(self, hidden):
    return hidden.bfloat16().add_(hidden).float().unsqueeze_(0)[0].round()


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    "between",
    [
        write_through_view,
        write_through_transposed_copy,
        write_to_constant,
        write_to_equal_tensors,
        write_narrower,
        lambda self, h: h * 2 if h.shape[1] > 1 else h,
        lambda self, h: h * 2 if h.shape[0] == h.shape[1] else h,
        lambda self, h: h / h.shape[1] ** 0.5 if h.shape[1] % 2 else h * len(h),
        lambda self, h: torch.stack([row * index for index, row in enumerate(h)]),
        lambda self, h: h[:, -4:].cumsum(1),
        lambda self, h: h[h.sum(-1) > 0] * 2,
        lambda self, h: h * h.argmax().item() / h.numel(),
        lambda self, h: torch.fft.ifft(torch.fft.fft(h) * 1j).imag,
        lambda self, h: h.masked_fill(h < 0, float("-inf")).exp(),
        lambda self, h: h * {1: 2.0, 3: 3.0, 5: 4.0, 8: 5.0}[h.shape[1]],
        lambda self, h: h.as_strided(h.shape, h.stride()),
    ],
)
def test_any_shape_gives_what_one_device_gives(between):
    assert_same(Net(between), inputs((2, 3), (5, 5), (1, 1), (2, 1), (3, 8), (2, 3)))


def test_a_branch_on_whole_number_inputs_is_checked_at_each_call():
    class Masked(Net):
        def forward(self, x, mask):
            return super().forward(x if mask.all() else -x)

    model, (x,) = Masked(), inputs((2,))
    masks = [torch.tensor(mask) for mask in ([1, 1], [1, 0], [1, 1, 1], [0, 1, 1])]
    results = on_ranks(2, model, (x, masks[0]), lambda split: [split(x, mask) for mask in masks])
    assert_close(results, [[model(x, mask) for mask in masks]] * 2)


def test_a_write_to_an_input_reaches_the_caller():
    class Writes(Net):
        def forward(self, x):
            return super().forward(x.mul_(2))

    def work(split):
        given = torch.ones(2, 4), torch.ones(4, 2).t()
        return list(map(split, given)), given

    assert_close(on_ranks(2, Writes(), inputs((2,)), work), [work(Writes())] * 2)


GAIN, TABLE = 1.0, torch.ones(16, 10)


def test_changes_to_globals_classes_and_closures_are_seen(monkeypatch):
    class Scaled(Net):
        factor = 1.0

        def __init__(self):
            super().__init__(lambda _, h: self.drop(h) * TABLE[: len(h)] * GAIN * self.factor)
            self.drop = nn.Dropout()

    model, (x,) = Scaled(), inputs((2,))

    def work(split):
        assert_close(split.eval()(x), model.eval()(x))
        for change in (
            lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
            lambda: setattr(Scaled, "factor", 5.0),
            lambda: TABLE.data.add_(1),
        ):
            change()
            assert_close(split(x), model(x))

    on_ranks(1, model, (x,), work)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_recurrent_layers_and_weights_that_a_hook_recomputes():
    model = Net(lambda self, h: self.rnn(h)[0])
    model.rnn = nn.LSTM(10, 10)
    nn.utils.weight_norm(model.down)
    calls = inputs((2, 3), (4, 1))
    assert_close(
        on_ranks(2, model, calls[:1], lambda split: list(map(split, calls))), [list(map(model, calls))] * 2
    )


def test_buffers_that_forward_updates_carry_over():
    def between(self, hidden):
        self.calls += 1
        return self.norm(hidden) * self.calls

    model = Net(between)
    model.norm = nn.BatchNorm1d(10)
    model.register_buffer("calls", torch.zeros(()))
    calls = inputs((5,), (4,), (5,))

    def work(module):
        return [module(x) for x in calls], module.eval()(calls[0])

    results = on_ranks(2, model, calls[:1], work)
    assert_close(results, [work(model)] * 2)


def test_random_numbers_are_rank_zeros_on_every_rank():
    model, (x,) = Net(lambda self, h: nn.functional.dropout(h) + torch.rand_like(h)), inputs((6,))
    seeds = iter(range(3))

    def work(split):
        torch.manual_seed(5 if split._meshwright.world.rank == 0 else next(seeds))
        return split(x)

    results = on_ranks(3, model, (x,), work)
    torch.manual_seed(5)
    assert_close(results, [model(x)] * 3)


def test_changes_to_the_split_module_are_seen():
    model, (x,) = Net(lambda self, h: h * self.scale * self.table * self.options["gain"]), inputs((2,))
    model.table, model.options = torch.ones(10), {"gain": 1}

    def work(module):
        results = [module(x)]
        for change in (
            lambda: setattr(module, "scale", 3.0),
            lambda: module.table.mul_(2),
            lambda: module.options.update(gain=5),
            lambda: module.up.register_forward_hook(lambda part, args, output: output.tanh()),
            lambda: module.down.weight.data.mul_(2),
        ):
            change()
            results.append(module(x))
        return [*results, module.double()(x.double())]

    assert_close(on_ranks(2, model, (x,), work), [work(copy.deepcopy(model))] * 2)


def test_autocast_is_followed_call_by_call():
    model, (x,) = Net(), inputs((2,))

    def work(module):
        with torch.autocast("cpu"):
            narrow = module(x)
        return narrow, module(x)

    (narrow, wide), _ = on_ranks(2, model, (x,), work)
    assert_close(narrow, work(model)[0], atol=0.02, rtol=0.02)
    assert_close(wide, model(x))


Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    values: Pair
    extra: dict


def test_results_keep_their_structure():
    class Structured(Net):
        def forward(self, batch, *, gain=1):
            y = super().forward(batch["x"]) * gain
            return Result(
                Pair(y, [y.shape, None]), {"rows": y.shape[0], "name": "'); exit('", "top": y.max(-1)}
            )

    model, (x, other) = Structured(), inputs((2,), (5,))
    result = on_ranks(2, model, ({"x": x},), lambda split: split({"x": other}, gain=0.5))[1]
    expected = model({"x": other}, gain=0.5)
    assert (type(result), type(result.values)) == (Result, Pair)
    assert result.values.second == [torch.Size([5, 3]), None]
    assert (result.extra["rows"], result.extra["name"]) == (5, expected.extra["name"])
    assert_close(
        (result.values.first, result.extra["top"].values), (expected.values.first, expected.extra["top"][0])
    )


@pytest.mark.parametrize("hardware", [None, "h100"])
def test_layer_drop_is_captured_if_it_is_switched_off(hardware):
    def planned(chance):
        net = Net(lambda self, hidden: hidden if torch.rand([]) < chance else hidden.tanh())
        return mw.plan(net, (torch.ones(2, 4),), mesh=mw.Mesh(tp=2), hardware=hardware)

    assert any("tanh" in op.name for op in planned(0.0).ops) and not planned(0.0).summary().notes
    assert "needs a tensor's values" in planned(0.1).summary().notes[0]


def test_an_error_that_one_device_would_raise_is_no_reason_for_pieces():
    model = Net(lambda self, h: h @ h)
    with pytest.raises(mw.MeshwrightError, match=r"h @ h.* failed during capture"):
        mw.plan(model, inputs((2,)), mesh=mw.Mesh(tp=2))
    assert type(model.up.weight) is nn.Parameter
