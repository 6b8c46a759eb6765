"""Split models inside `transformers.pipeline`, and Whisper's own `generate`."""

import numpy as np
import pytest
import torch
import transformers as T
from PIL import Image
from torch.testing import assert_close

from tests.hf.kinds import save_kind
from tests.hf.tiny import on_ranks, save_tiny

WHISPER = "openai/whisper-tiny"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{index}" for index in range(96))]
PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8))
SOUND = np.random.default_rng(0).normal(0, 0.1, 16_000 * 35).astype(np.float32)


def leaves(result):
    items = result.values() if isinstance(result, dict) else result
    return (
        [leaf for each in items for leaf in leaves(each)]
        if isinstance(result, dict | list | tuple)
        else [result]
    )


@pytest.mark.grid(keep="fill-mask")
@pytest.mark.parametrize(
    ("task", "kind", "given", "options"),
    [
        ("fill-mask", "masked", "w1 [MASK] w2", {}),
        ("feature-extraction", "bert", "w1 w2", {}),
        ("text-classification", "classifier", ["w1 w2", "w3"], {"batch_size": 2}),
        ("text-generation", "llama", "w1 w2", {"max_new_tokens": 3, "do_sample": False}),
        ("image-classification", "vit", PICTURE, {}),
        ("zero-shot-image-classification", "clip", PICTURE, {"candidate_labels": ["w1", "w2"]}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_pipeline_gives_what_it_gives_with_the_whole_model(tmp_path, task, kind, given, options):
    reference = save_tiny(tmp_path, kind) if kind == "llama" else save_kind(tmp_path, kind)[0]

    def work(model):
        vocabulary = {word: index for index, word in enumerate(WORDS)}
        tokenizer = T.BertTokenizer(vocabulary, model_input_names=["input_ids", "attention_mask"])
        images = T.ViTImageProcessorPil(size={"height": 8, "width": 8}) if "image" in task else None
        return leaves(T.pipeline(task, model, tokenizer=tokenizer, image_processor=images)(given, **options))

    expected = pytest.approx(work(reference), abs=1e-4)
    assert on_ranks(2, tmp_path, work) == [expected] * 2


@pytest.mark.exhaustive
def test_whisper_detects_the_language_and_times_short_and_long_recordings():
    processor = T.AutoProcessor.from_pretrained(WHISPER)
    options = {"sampling_rate": 16_000, "return_attention_mask": True, "return_tensors": "pt"}
    short = processor(SOUND[:32_000], **options)
    long = processor([SOUND, SOUND[:100_000]], truncation=False, padding="longest", **options)

    def work(model):
        torch.manual_seed(0)
        retrying = {"temperature": (0.0, 0.5), "logprob_threshold": -0.5, "no_speech_threshold": 0.99}
        timed = model.generate(**short, max_new_tokens=4, return_token_timestamps=True)
        return (
            model.detect_language(short["input_features"]),
            timed["sequences"],
            timed["token_timestamps"],
            model.generate(**long, max_new_tokens=4, return_timestamps=True, **retrying),
        )

    reference = T.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    assert_close(on_ranks(2, WHISPER, work), [work(reference)] * 2)
