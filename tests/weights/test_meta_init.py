"""Models that are built on `meta`."""

import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import meshwright as mw
from tests.hf.tiny import tiny_config
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

BATCHES = zoo.batches("small")
X = {"input": torch.ones(2, 3)}


def on_meta(make):
    with torch.device("meta"):
        return make()


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt", "."])
def test_weights_from_a_file(tmp_path, name):
    safetensors.torch.save_file(zoo.build("small").state_dict(), tmp_path / "model.safetensors")
    torch.save(zoo.build("small").state_dict(), tmp_path / "model.pt")
    options = {"weights": tmp_path / name, "strategy": "fsdp"}
    results = training_on(3, on_meta(zoo.Small).double(), BATCHES[0], lambda m: train(m, BATCHES), **options)
    assert_all_equal(results, train(zoo.build("small"), BATCHES))


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_init_gives_what_apply_gives_under_any_mesh(model_type):
    """GPT-2's blocks rescale their children's weights, and Llama has a buffer to compute."""

    def make():
        return transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, num_hidden_layers=1))

    def init(module):
        torch.manual_seed(len(str(module)))
        helper._init_weights(module)

    helper, expected = on_meta(make), on_meta(make).to_empty(device="cpu")
    expected.tie_weights()
    expected.apply(init)
    example = zoo.batch(model_type) | {"use_cache": False}

    def work(model):
        return mw.full_state_dict(model), model.eval()(**example).loss

    results = training_on(2, on_meta(make), example, work, init=init, strategy="tensor")
    assert_all_equal(results, (expected.state_dict(), expected.eval()(**example).loss), 1e-5)


def test_one_whole_tensor_is_in_memory_at_a_time():
    seen = []

    def init(module):
        assert not any(each() for each in seen)
        if isinstance(module, nn.Linear) and not module.weight.is_meta:
            module.reset_parameters()
            seen.append(weakref.ref(module.weight.untyped_storage()))

    training_on(1, on_meta(lambda: nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))), X, id, init=init)
    assert len(seen) == 4


def test_init_by_name_fills_what_the_weights_lack_alike_on_all_ranks():
    options = {"weights": {"bias": torch.ones(3)}, "init": lambda name, tensor: tensor.normal_()}
    first, second = training_on(2, on_meta(lambda: nn.Linear(3, 3)), X, mw.full_state_dict, **options)
    assert_all_equal([first], second, 0)
    assert first["bias"].tolist() == [1, 1, 1] and first["weight"].std() > 0


class Evil:
    def __reduce__(self):
        return (pytest.fail, ("the file was run",))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "0.weight is on `meta`"),
        ({"weights": {"0.weight": torch.ones(3), "0.bias": torch.ones(3)}}, "0.running_mean is on `meta`"),
        ({"weights": {"0.weight": torch.ones(4)}}, r"0.weight has shape \[4\]"),
        ({"weights": {"other": torch.ones(3)}}, "holds other, which the model lacks"),
        ({"init": lambda module: module.to_empty(device="cpu", recurse=False)}, "left 0.weight"),
        ({"weights": "evil.pt"}, "holds more than tensors"),
        ({"weights": "absent.pt"}, "does not exist"),
        (
            {"init": lambda module: [nn.init.ones_(each) for each in module.parameters(False)]},
            "left 0.running_mean",
        ),
        ({"init": lambda name, tensor: None if "tracked" in name else tensor.fill_(1)}, "left 0.num_batches"),
    ],
)
def test_what_is_left_without_a_value_or_does_not_fit_is_named(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"0.weight": Evil()}, "evil.pt")
    with pytest.raises(mw.MeshwrightError, match=message):
        training_on(2, on_meta(lambda: nn.Sequential(nn.BatchNorm1d(3))), X, id, **options)
