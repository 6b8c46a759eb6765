"""Which weights a job on Ascend loads as FRACTAL_NZ. CPU ranks stand in for NPUs, beside a mock torch_npu."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.distributed.world import World
from meshwright.runtime.parallelize import parallelize_in
from meshwright.weights import ascend_nz
from tests.hf import tiny
from tests.kernels.conftest import command, no_cann

__all__ = ["command", "no_cann"]
IDS = torch.tensor([1, 4, 2])
PINS = {"up.weight": ("tp", None), "down.weight": (None, "tp")}
MULTIPLIED = {"up.weight", "down.weight"}


class Net(nn.Module):
    """The table multiplies too, and so does `wide`, which has no NZ form."""

    def __init__(self):
        super().__init__()
        self.table, self.up, self.down = nn.Embedding(5, 8), nn.Linear(8, 64), nn.Linear(64, 8)
        self.half()
        self.wide = nn.Linear(5, 5)

    def forward(self, ids):
        hidden = self.down(self.up(self.table(ids)).relu())
        return self.wide(nn.functional.linear(hidden, self.table.weight).float()).sum()


@pytest.fixture
def torch_npu(monkeypatch):
    """Like the real one, it gives a new tensor of the same shape, and converts only when that is allowed."""
    config, converted = SimpleNamespace(allow_internal_format=False), []

    def npu_format_cast(tensor, number):
        assert number == 29 and config.allow_internal_format
        converted.append(tensor.clone())
        return converted[-1]

    def kept_as_nz(model):
        places = {each.data_ptr() for each in converted}
        return {name for name, each in model.named_parameters() if each.data_ptr() in places}

    module = SimpleNamespace(npu=SimpleNamespace(config=config), npu_format_cast=npu_format_cast)
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(ascend_nz, "_DEVICE_TYPE", "cpu")
    torch.manual_seed(0)
    return SimpleNamespace(kept_as_nz=kept_as_nz, converted=converted)


def on_two_ranks(model, plan=None, **options):
    """Each rank's model, and its output."""

    def work(world):
        split = parallelize_in(world, model, (IDS,), {}, None if plan else mw.Mesh(tp=2), plan, options)
        return split, split(IDS)

    return run_ranks(2, work)


@pytest.mark.parametrize(
    ("chip", "options", "variable", "expected"),
    [
        ("Ascend310P3", {}, "", MULTIPLIED),
        ("Ascend310P3", {"format_mode": "plain"}, "", set()),
        ("Ascend310P3", {"train": True}, "", set()),
        ("Ascend910B3", {}, "", set()),
        ("Ascend910B3", {"format_mode": "private"}, "1", MULTIPLIED),
        ("Ascend910B3", {}, "0", MULTIPLIED),
        ("", {}, "0", set()),
    ],
)
def test_the_chip_and_the_mode_decide(chip, options, variable, expected, torch_npu, monkeypatch):
    monkeypatch.setattr(World, "chip", chip)
    monkeypatch.setenv("MS_FORMAT_MODE", variable)
    model = Net()
    for split, output in on_two_ranks(model, shard=PINS, search=False, **options):
        assert torch_npu.kept_as_nz(split) == expected
        torch.testing.assert_close(output, model(IDS), atol=2e-2, rtol=0)
    assert len(torch_npu.converted) == 2 * len(expected)


@pytest.mark.parametrize("train", [False, True])
def test_a_job_converts_the_weights_that_its_plan_lists_as_nz(train, torch_npu, command):
    model, options = Net(), {"hardware": "ascend-910b3", "format_mode": "private", "train": train}
    mw.plan(model, (IDS,), mesh=mw.Mesh(tp=2), shard=PINS, search=False, **options).save("plan.json")
    on_two_ranks(model, mw.Plan.load("plan.json"))
    listed = [
        slot[0]["ori_shape"]
        for kernel in json.loads(command("kernels", "list", "plan.json", "--json").out)["kernels"]
        for slot in kernel["inputs"] * kernel["count"]
        if slot[0] and slot[0]["format"] == "FRACTAL_NZ"
    ]
    assert sorted(listed) == sorted(list(each.shape) for each in torch_npu.converted)
    assert len(listed) == (0 if train else 4)


def test_another_device_is_left_alone(torch_npu, monkeypatch):
    monkeypatch.setattr(ascend_nz, "_DEVICE_TYPE", "npu")
    on_two_ranks(Net(), hardware="ascend-310p3", shard=PINS, search=False)
    assert not torch_npu.converted


def test_a_pretrained_model_keeps_all_but_its_tied_table(torch_npu, monkeypatch, tmp_path):
    monkeypatch.setattr(World, "chip", "Ascend310P3")
    tiny.save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    for model in tiny.on_ranks(2, tmp_path, lambda model: model, dtype=torch.float16):
        projections = {name for name, _ in model.named_parameters() if name.endswith("_proj.weight")}
        assert projections and torch_npu.kept_as_nz(model) == projections
