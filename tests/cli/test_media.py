"""`generate` with an image, a recording or an encoder, and `plan` and `verify` with the same models."""

import json
import sys

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers as T
from PIL import Image, ImageDraw
from torch.testing import assert_close

import meshwright as mw
from meshwright.hf import example_inputs
from meshwright.hf.media_files import read_audio, read_image
from meshwright.hf.repository import Repository
from tests.helpers import meshwright
from tests.hf.kinds import save_kind, save_llava

GPT2, WHISPER, T5 = "openai-community/gpt2", "openai/whisper-tiny", "google/flan-t5-small"


def picture():
    image = Image.new("RGB", (24, 16), "white")
    ImageDraw.Draw(image).rectangle((0, 0, 7, 7), fill="black")
    return image


def tone(rate, seconds=1):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    picture().rotate(90, expand=True).save(path, "JPEG", exif=exif, quality=100)


def transparent(path):
    image = Image.new("RGBA", picture().size)
    image.putalpha(picture().convert("L").point(lambda value: 255 - value))
    image.save(path, "PNG")


@pytest.mark.parametrize(
    "save",
    [
        rotated,
        transparent,
        lambda path: picture().convert("CMYK").save(path, "JPEG", quality=100),
        lambda path: picture().convert("P").save(path, "GIF"),
        lambda path: picture().save(path, "WEBP", lossless=True),
        lambda path: Image.fromarray(np.asarray(picture())[..., 0].astype(np.uint16) * 256 + 255).save(
            path, "PNG"
        ),
    ],
    ids=["rotated", "transparent", "CMYK", "palette", "WebP", "16 bits"],
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, save):
    save(tmp_path / "image")
    np.testing.assert_allclose(read_image(str(tmp_path / "image")), picture(), atol=3)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8_000), ("a.flac", 44_100), ("a.ogg", 48_000)])
def test_a_recording_gets_one_channel_and_the_models_rate(tmp_path, name, rate):
    soundfile.write(tmp_path / name, np.stack([0 * tone(rate), 2 * tone(rate)], axis=1), rate)
    samples = read_audio(str(tmp_path / name), 16_000)
    np.testing.assert_allclose(samples[500:-500], tone(16_000)[500:-500], atol=0.03)


def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    (path := tmp_path / "notes").write_text("not a picture")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8_000)
    with pytest.raises(mw.MeshwrightError, match=r"--image .*notes cannot be read"):
        read_image(str(path))
    with pytest.raises(mw.MeshwrightError, match=r"--audio .*notes cannot be read"):
        read_audio(str(path), 16_000)
    with pytest.raises(mw.MeshwrightError, match=r"empty.wav is empty"):
        read_audio(str(tmp_path / "empty.wav"), 16_000)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(mw.MeshwrightError, match=r"pip install 'meshwright\[media\]'"):
        read_audio(str(path), 16_000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "Give --prompt, --input, --image or --audio"), (("--image", "a.png"), "no such file")],
)
def test_missing_input_is_refused_before_any_rank_starts(command, flags, message):
    outcome = command("generate", "model", *flags)
    assert outcome.code == 2 and message in " ".join(outcome.err.split())


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), T.AutoTokenizer.from_pretrained(GPT2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}"
    return folder, *save_llava(folder, tokenizer, template)


def generate(model, *flags):
    return meshwright("generate", model, "-n", "2", "--device", "cpu", "--max-new-tokens", "6", *flags)


def new_ids(model, *flags):
    result = generate(model, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["token_ids"]


@pytest.mark.exhaustive
def test_images_give_the_tokens_of_one_process(llava, tmp_path):
    folder, model, processor = llava
    transparent(path := tmp_path / "a.png")
    inputs = processor(text="<image><image>What?", images=[picture()] * 2, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
    assert new_ids(folder, "--image", path, "--image", path, "--prompt", "What?") == expected.tolist()


@pytest.mark.exhaustive
def test_a_long_recording_is_transcribed_to_its_end(tmp_path):
    samples = np.concatenate([tone(16_000, 20), np.random.default_rng(0).normal(0, 0.1, 16_000 * 20)])
    soundfile.write(path := tmp_path / "long.wav", samples, 16_000, "FLOAT")
    options = {
        "sampling_rate": 16_000,
        "truncation": False,
        "padding": "longest",
        "return_attention_mask": True,
    }
    inputs = T.AutoProcessor.from_pretrained(WHISPER)(
        samples.astype("float32"), return_tensors="pt", **options
    )
    model = T.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    assert (
        new_ids(WHISPER, "--audio", path)
        == model.generate(**inputs, max_new_tokens=6, return_timestamps=True)[0].tolist()
    )


@pytest.mark.exhaustive
def test_an_encoder_decoder_streams_its_answer():
    result = generate(T5, "--prompt", "Translate to German: The house is wonderful.")
    assert result.stdout == "Das Haus ist schön.\n"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "flag", "message"),
    [
        (WHISPER, "--prompt", "Give it a file with --audio"),
        (T5, "--image", "takes no --image"),
        ("sentence-transformers/all-MiniLM-L6-v2", "--prompt", "BertModel, which does not generate text"),
    ],
)
def test_a_model_that_takes_other_input_says_so(tmp_path, model, flag, message):
    picture().save(tmp_path / "a.png")
    result = generate(model, flag, tmp_path / "a.png")
    assert result.returncode == 2 and message in " ".join(result.stderr.split())


@pytest.mark.exhaustive
def test_verify_passes_an_image_through_the_tower(command, llava):
    built = example_inputs.to_verify(Repository(str(llava[0]), {}, False), 2, None, None, train=True)
    assert built.kwargs["pixel_values"].shape == (2, 3, 8, 8)
    assert_close(built.model(**built.kwargs).loss, llava[1](**built.kwargs).loss)
    assert command("verify", llava[0], "-n", 2, "--strategy", "tensor").code == 0


@pytest.mark.grid(keep="time series")
@pytest.mark.parametrize("kind", ["time series", "llava", "blip2", "qwen2_vl", "clip", "wav2vec2"])
def test_plan_splits_what_its_example_does_not_reach(command, tmp_path, kind):
    model, _ = save_kind(tmp_path / "model", kind)
    flags = (tmp_path / "model", "--mesh", "tp=2", "--strategy", "tensor")
    report = json.loads(command("plan", *flags, "--json").out)
    assert max(report["param_bytes"]) < 0.6 * 4 * model.num_parameters()
    if kind == "time series":
        assert "count only the weights" in report["notes"][0]
        assert command("plan", *flags, "--html", tmp_path / "plan.html").code == 0


@pytest.mark.exhaustive
def test_plan_and_verify_take_an_adapters_folder(command, tmp_path):
    torch.manual_seed(0)
    model, _ = save_kind(tmp_path / "base", "t5")
    peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained(
        tmp_path / "lora"
    )
    assert command("plan", tmp_path / "lora", "--mesh", "tp=2", "--train").code == 0
    assert command("verify", tmp_path / "lora", "-n", 2, "--strategy", "tensor").code == 0
