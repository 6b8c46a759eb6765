import errno
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.training.checkpoints import saving
from tests.training import zoo
from tests.training.loop import adamw, assert_all_equal, train, training_on

BATCHES = zoo.batches("small")
VERSION_1 = Path(__file__).with_name("version_1")
WAYS = {
    "one": (1, "auto"),
    "tensor": (2, "tensor"),
    "fsdp": (3, "fsdp"),
    "pipeline": (2, "pipeline"),
    "mixed": (mw.Mesh(dp=2, tp=2), {"dp": "fsdp", "tp": "tensor"}),
}


def on(way, work, name="small", seed=0):
    mesh, strategy = WAYS[way]
    return training_on(mesh, zoo.build(name, seed), zoo.batch(name), work, strategy=strategy)


def save_after_a_step(folder, way="tensor", name="small", extra=None):
    def work(model):
        train(model, zoo.batches(name)[:1], optimizer := adamw(model))
        mw.save(folder, model, optimizer, extra)

    on(way, work, name)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("gpt2", "tensor", "fsdp"),
        ("resnet", "fsdp", "tensor"),
        ("small", "tensor", "one"),
        ("small", "pipeline", "mixed"),
        ("small", "mixed", "pipeline"),
    ],
)
def test_training_resumes_under_another_mesh_and_strategy(tmp_path, name, first, second):
    save_after_a_step(tmp_path, first, name)

    def resume(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1.0)
        mw.load(tmp_path, model, optimizer)
        return train(model, zoo.batches(name)[1:], optimizer)

    log, weights = train(zoo.build(name), zoo.batches(name))
    assert_all_equal(on(second, resume, name, seed=1), (log[1:], weights))


def test_dropout_and_other_random_numbers_go_on_as_they_would_have(tmp_path):
    def work(model):
        mw.save(tmp_path, model)
        first = train(model, BATCHES), torch.rand(1)
        mw.load(tmp_path, model)
        assert_close((train(model, BATCHES), torch.rand(1)), first, rtol=0, atol=0)

    training_on(2, zoo.Small(0.5), BATCHES[0], work, strategy="data")
    expected = on("one", lambda model: (mw.save(tmp_path, model), random.random()))
    assert on("one", lambda model: (mw.load(tmp_path, model), random.random())) == expected


def test_extra_comes_back_with_its_types(tmp_path):
    extra = {
        "step": 3,
        7: (1.5, float("inf"), None, "é", b"\0"),
        "at": Counter({30: 1}),
        "seen": {1, 2},
        "big": 2**70,
    }
    save_after_a_step(tmp_path, extra=[extra, torch.arange(3).bfloat16()])
    loaded, tensor = on("one", lambda model: mw.load(tmp_path, model))[0]
    assert repr(loaded) == repr(extra)
    assert_close(tensor, torch.arange(3).bfloat16())


def fill_the_disk(monkeypatch):
    def save_file(tensors, path):
        if path.name == "rank-1.safetensors":
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        real(tensors, path)

    real = safetensors.torch.save_file
    monkeypatch.setattr(safetensors.torch, "save_file", save_file)


@pytest.mark.parametrize("fault", ["disk", "extra"])
def test_a_failed_save_leaves_the_previous_checkpoint_and_a_good_one_replaces_it(
    tmp_path, monkeypatch, fault
):
    save_after_a_step(tmp_path, extra=1)
    before = sorted(tmp_path.rglob("*"))
    with (
        monkeypatch.context() as patch,
        pytest.raises(
            mw.MeshwrightError, match="No space left" if fault == "disk" else r"extra\[0\] is a range"
        ),
    ):
        if fault == "disk":
            fill_the_disk(patch)
        save_after_a_step(tmp_path, extra=2 if fault == "disk" else [range(3)])
    assert sorted(tmp_path.rglob("*")) == before and on("one", lambda model: mw.load(tmp_path, model)) == [1]
    save_after_a_step(tmp_path, extra=3)
    assert len(list(tmp_path.iterdir())) == 2 and on("one", lambda model: mw.load(tmp_path, model)) == [3]


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def newer(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("rank-1.safetensors", flip, "is damaged"),
        ("rank-0.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4]), "is damaged"),
        ("rank-1.safetensors", Path.unlink, "cannot be read"),
        ("meshwright-checkpoint.json", flip, "is damaged"),
        ("meshwright-checkpoint.json", newer, "has the newer format version 2"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_file_name_and_changes_nothing(tmp_path, file, damage, message):
    save_after_a_step(tmp_path)
    damage(next(tmp_path.rglob(file)))

    def work(model):
        with pytest.raises(mw.MeshwrightError, match=f"{file} {message}"):
            mw.load(tmp_path, model)
        return mw.full_state_dict(model)

    assert_all_equal(on("fsdp", work), zoo.build("small").state_dict(), 0)


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("encoder", adamw, "is of another model"),
        ("small", lambda model: torch.optim.SGD(model.parameters()), "has AdamW, not SGD"),
        ("small", lambda model: torch.optim.AdamW(model.blocks.parameters()), "other groups"),
    ],
)
def test_another_model_or_optimizer_is_refused(tmp_path, name, make, message):
    save_after_a_step(tmp_path)
    with pytest.raises(mw.MeshwrightError, match=message):
        on("one", lambda model: mw.load(tmp_path, model, make(model)), name)


def test_a_folder_that_the_ranks_do_not_share_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_VISIBLE_SECONDS", 0.0)
    with pytest.raises(mw.MeshwrightError, match="do not share that folder"):
        on("tensor", lambda model: mw.save(tmp_path / str(model._meshwright.world.rank), model))


def test_a_checkpoint_of_format_version_1_opens(tmp_path):
    """It is of this layer on two ranks, after one step of AdamW with gradients of 1."""
    model = torch.nn.Linear(2, 3)

    def work(split):
        optimizer = torch.optim.AdamW(split.parameters())
        extra = mw.load(shutil.copytree(VERSION_1, tmp_path / "copy"), split, optimizer)
        return (
            extra,
            split.weight.detach(),
            optimizer.state[split.weight]["exp_avg"],
            optimizer.param_groups[0]["lr"],
        )

    weight = torch.arange(6.0).view(3, 2) - 0.5
    assert_all_equal(
        training_on(1, model, {"input": torch.ones(2, 2)}, work),
        ({"step": 1}, weight, torch.full((3, 2), 0.1), 0.5),
    )


def test_groups_by_the_number_of_dims_resume_in_a_pipeline(tmp_path):
    def work(model):
        groups = [[each for each in model.parameters() if (each.ndim > 1) == flag] for flag in (True, False)]
        optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}])
        train(model, BATCHES[:1], optimizer)
        mw.save(tmp_path, model, optimizer, "saved")
        return mw.load(tmp_path, model, optimizer), len(groups[0])

    assert on("pipeline", work) == [("saved", 10)] * 2
