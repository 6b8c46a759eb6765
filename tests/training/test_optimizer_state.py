"""Checkpoints of optimizers whose state is not one float for each element."""

import functools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.training.checkpoints import optimizer_state, shard_state
from tests.training.loop import training_on

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(1))
FSDP, TENSOR, WHOLE, PIPELINE = (2, "fsdp"), (2, "tensor"), (2, "data"), (2, "pipeline")


class Net(nn.Module):
    """Of the two shards of `layers.2.weight`, only one reaches the 4,096 elements that get quantized."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.Linear(256, 64), nn.Linear(64, 127), nn.Linear(127, 1)
        )

    def forward(self, x):
        return self.layers(x.to(self.layers[0].weight.dtype)).square().mean()


class Tagged(torch.Tensor):
    """Has values of its own, and a scale as an attribute."""


class Wrapper(torch.Tensor):
    """Has no values of its own, and does not say how to take it apart."""

    def __new__(cls, codes, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        self.codes, self.scale = codes, scale
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise NotImplementedError(operator)


def quantized(values):
    scale = values.abs().max() / 127 if values.numel() else torch.tensor(1.0)
    return (values / scale).round().to(torch.int8), scale


def tagged(values):
    codes, scale = quantized(values)
    result = codes.as_subclass(Tagged)
    result.scale = scale
    return result


def in_blocks(values):
    if values.numel() < 4096:
        return {"values": values}
    codes, scales = zip(*map(quantized, values.reshape(-1, 64)), strict=True)
    return {"codes": torch.stack(codes).view_as(values), "scales": torch.stack(scales)}


FORMS = {
    "blocks": (
        in_blocks,
        lambda s: s["values"] if "values" in s else s["codes"].view(-1, 64) * s["scales"][:, None],
    ),
    "scalar": (lambda v: dict(zip("cs", quantized(v), strict=True)), lambda s: s["c"] * s["s"]),
    "nested": (
        lambda v: {"m": {"pair": quantized(v), "shape": v.shape}},
        lambda s: torch.mul(*s["m"]["pair"]),
    ),
    "subclass": (lambda v: {"m": tagged(v)}, lambda s: s["m"].as_subclass(torch.Tensor) * s["m"].scale),
    "wrapper": (lambda v: {"m": Wrapper(*quantized(v))}, lambda s: s["m"].codes * s["m"].scale),
    "float32": (lambda v: {"m": v, "count": torch.ones(1), "mode": "plain"}, lambda s: s["m"]),
}


class Momentum(torch.optim.Optimizer):
    """Keeps its momentum in one of `FORMS`, and a count that belongs to no parameter."""

    def __init__(self, params, form):
        super().__init__(params, {"form": form, "dtype": torch.float32})

    @torch.no_grad()
    def step(self):
        group = self.param_groups[0]
        is_trial = len(group["params"]) == 1  # an unknown optimizer is first tried on one small matrix
        pack, unpack = FORMS["float32" if is_trial else group["form"]]
        self.state["steps"] = self.state.get("steps", 0) + 1
        for weight in (each for each in group["params"] if each.grad is not None):
            move, state = weight.grad.to(group["dtype"], copy=True), self.state[weight]
            move += 0.9 * unpack(state).view_as(move) if state else 0
            state.update(pack(move))
            weight -= 0.01 * move / self.state["steps"]


def on(way, work, make, dtype=torch.float32):
    torch.manual_seed(0)
    mesh, strategy = way
    return training_on(
        mesh, Net().to(dtype), {"x": X}, lambda m: work(m, make(m.parameters())), strategy=strategy
    )


def steps(model, optimizer, count=2):
    for _ in range(count):
        mw.forward_backward(model, x=X)
        optimizer.step()
        optimizer.zero_grad()
    return mw.full_state_dict(model)


def saved_and_continued(folder, way, make, **options):
    def work(model, optimizer):
        steps(model, optimizer)
        mw.save(folder, model, optimizer)
        return steps(model, optimizer)

    return on(way, work, make, **options)[0]


def resumed(folder, way, make, **options):
    return on(way, lambda *both: (mw.load(folder, *both), steps(*both))[1], make, **options)[0]


def assert_refused(folder, way, make, message):
    def work(model, optimizer):
        before = mw.full_state_dict(model)
        with pytest.raises(mw.MeshwrightError, match=message):
            mw.load(folder, model, optimizer)
        assert_close(mw.full_state_dict(model), before, rtol=0, atol=0)
        assert not optimizer.state
        mw.load(folder, model)

    on(way, work, make)


def momentum(form):
    return functools.partial(Momentum, form=form)


@pytest.mark.parametrize("form", ["blocks", "scalar", "nested", "subclass", "wrapper"])
def test_state_resumes_exactly_on_the_same_shards_and_is_refused_on_others(tmp_path, form):
    expected = saved_and_continued(tmp_path, FSDP, momentum(form))
    assert_close(resumed(tmp_path, FSDP, momentum(form)), expected, rtol=0, atol=0)
    assert_refused(tmp_path, WHOLE, momentum(form), r"state of layers\.0\.weight .* plan that saved it, on 2")


@pytest.mark.parametrize(("first", "second"), [(WHOLE, (1, "fsdp")), (PIPELINE, WHOLE), (WHOLE, PIPELINE)])
def test_the_state_of_whole_weights_moves_to_any_plan_that_keeps_them_whole(tmp_path, first, second):
    expected = saved_and_continued(tmp_path, first, momentum("blocks"))
    assert_close(resumed(tmp_path, second, momentum("blocks")), expected)
    assert_refused(tmp_path, TENSOR, momentum("blocks"), "fits only the shards")


def test_float32_state_of_bfloat16_weights_keeps_its_precision_and_can_move(tmp_path):
    make = momentum("float32")

    def first_state(model, optimizer):
        return optimizer.state[model.layers[0].weight]

    def save(model, optimizer):
        steps(model, optimizer)
        mw.save(tmp_path, model, optimizer)
        return first_state(model, optimizer)

    def load(model, optimizer):
        mw.load(tmp_path, model, optimizer)
        return first_state(model, optimizer)

    states = on((1, "auto"), save, make, torch.bfloat16)
    moved = on(FSDP, load, make, torch.bfloat16)
    dim = 0 if len(moved[0]["m"]) < len(states[0]["m"]) else 1
    assert_close(torch.cat([each["m"] for each in moved], dim), states[0]["m"], rtol=0, atol=0)
    assert [each["mode"] for each in moved] == ["plain"] * 2


def test_a_class_that_the_program_lacks_is_not_imported(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shard_state, "_title", lambda kind: "os.system")
        saved_and_continued(tmp_path, FSDP, momentum("subclass"))
    assert_refused(tmp_path, FSDP, momentum("subclass"), "holds a os.system, and this program has no such")


def test_an_older_checkpoint_with_the_state_of_only_the_first_shard_is_refused(tmp_path, monkeypatch):
    make = momentum("blocks")
    monkeypatch.setattr(optimizer_state, "tied_to_shards", lambda *args: set())
    saved_and_continued(tmp_path, FSDP, make)
    assert_refused(tmp_path, FSDP, make, "for only one of its 2 shards")
    expected = saved_and_continued(tmp_path, WHOLE, make)
    assert_close(resumed(tmp_path, WHOLE, make), expected, rtol=0, atol=0)
    assert_refused(tmp_path, FSDP, make, "fits only the shards")
