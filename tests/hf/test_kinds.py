"""Encoders, encoder-decoders, and models of images and sound, by `from_pretrained` alone."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from tests.hf.kinds import KINDS, save_kind, text
from tests.hf.tiny import on_ranks, weight_bytes

GENERATING = ["t5", "bart", "whisper", "llava", "blip2", "instructblip", "qwen2_vl"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def with_decoder(model, inputs):
    return inputs | (
        {"decoder_input_ids": text()["input_ids"][:, 4:]} if model.config.is_encoder_decoder else {}
    )


def first_floats(output):
    return next(each for each in output.values() if each.is_floating_point())


@pytest.mark.grid(keep="time series")
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_is_split_as_its_own_class(tmp_path, kind):
    reference, inputs = save_kind(tmp_path, kind)

    def work(model):
        with torch.no_grad():
            return first_floats(model(**with_decoder(model, inputs)))

    for name, held, output in on_ranks(2, tmp_path, lambda m: (type(m).__name__, weight_bytes(m), work(m))):
        assert name == type(reference).__name__ and held < 0.6 * weight_bytes(reference)
        assert_close(output, work(reference), **CLOSE)


@pytest.mark.grid(keep="3-t5")
@pytest.mark.parametrize("kind", GENERATING)
@pytest.mark.parametrize("ranks", [2, 3])
def test_greedy_search_sampling_and_beams(tmp_path, kind, ranks):
    """Of three ranks, one holds no head."""
    reference, inputs = save_kind(tmp_path, kind)
    common = inputs | {"min_new_tokens": 4, "max_new_tokens": 4}

    def work(model):
        greedy = model.generate(**common, output_logits=True, return_dict_in_generate=True)
        torch.manual_seed(3)
        sampled = model.generate(**common, do_sample=True)
        return greedy.sequences, greedy.logits, sampled, model.generate(**common, num_beams=2)

    assert_close(on_ranks(ranks, tmp_path, work), [work(reference)] * ranks, **CLOSE)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["t5", "llava", "qwen2_vl"])
def test_generating_in_a_pipeline_of_stages(tmp_path, kind):
    reference, inputs = save_kind(tmp_path, kind)

    def work(model):
        return model.generate(**inputs, max_new_tokens=3)

    assert_close(on_ranks(2, tmp_path, work, strategy="pipeline"), [work(reference)] * 2)


@pytest.mark.grid(keep="tensor-llava")
@pytest.mark.parametrize("kind", ["bert", "vit", "time series", "t5", "whisper", "llava", "qwen2_vl"])
@pytest.mark.parametrize("strategy", ["tensor", "fsdp"])
def test_gradients_reach_every_split_weight(tmp_path, kind, strategy):
    reference, inputs = save_kind(tmp_path, kind)

    def work(model):
        first_floats(model.eval()(**with_decoder(model, inputs))).sin().mean().backward()
        named = model.named_parameters()
        return {name: mw.whole(each.grad) for name, each in named if each.grad is not None}

    expected = work(reference)
    results = on_ranks(
        2, tmp_path, lambda m: (weight_bytes(m), work(m)), train=True, strategy=strategy, seq=8
    )
    for held, gradients in results:
        assert held < 0.6 * weight_bytes(reference)
        assert_close(gradients, expected, **CLOSE)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    "labels", [torch.tensor([[1.0, 1.0], [0.0, 1.0]]), torch.tensor([0, 1])], ids=["floats", "classes"]
)
def test_the_first_labels_decide_a_classifiers_loss(tmp_path, labels):
    reference, inputs = save_kind(tmp_path, "classifier")

    def work(model):
        return model(**inputs, labels=labels).loss

    assert_close(on_ranks(2, tmp_path, work, train=True, seq=8), [work(reference)] * 2)
