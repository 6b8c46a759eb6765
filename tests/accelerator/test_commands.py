"""`meshwright generate` and the fine-tuning example, on two of the stand-in's devices."""

import json
import re

import pytest
import torch
from transformers import AutoTokenizer

from tests.accelerator import standin
from tests.helpers import ROOT, meshwright
from tests.hf.tiny import save_tiny

PROMPT = "Why is the sky blue?"
GUISES = pytest.mark.parametrize("guise", ["cuda", "npu"])


def saved(folder, model_type):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.save_pretrained(folder)
    return tokenizer, save_tiny(folder, model_type, vocab_size=len(tokenizer), num_hidden_layers=1)


def generate(folder, guise, model_type, cards=2):
    """What the command has said on stderr, once it has given one process's tokens."""
    tokenizer, model = saved(folder, model_type)
    flags = ["--prompt", PROMPT, "-n", 2, "--dtype", "float32", "--max-new-tokens", 6, "--json"]
    job = meshwright("generate", folder, *flags, env=standin.environment(guise, cards))
    assert job.returncode == 0, job.stderr
    answer, inputs = json.loads(job.stdout), tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        expected = model.generate(**inputs, max_new_tokens=6, do_sample=False)
    assert answer["token_ids"] == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert [each["device"] for each in answer["ranks"]] == [f"{guise}:0", f"{guise}:{cards - 1}"]
    return job.stderr


@pytest.mark.exhaustive
@GUISES
def test_generate_gives_one_process_tokens_without_falling_back(guise, tmp_path):
    said = generate(tmp_path, guise, "llama")
    assert "not as a graph" not in said and "switched off" not in said


@pytest.mark.exhaustive
def test_generate_on_one_card_shares_it_and_says_that_this_is_slow(tmp_path):
    said = generate(tmp_path, "npu", "llama", cards=1)
    assert said.count("ranks 0 and 1 share one") == 1 and "not as a graph" not in said


@pytest.mark.exhaustive
def test_generate_says_once_why_a_model_is_not_replayed(tmp_path):
    assert generate(tmp_path, "npu", "mamba").count("not as a graph") == 1


@pytest.mark.exhaustive
@GUISES
def test_the_fine_tuning_example_gives_the_losses_of_one_cpu_process(guise, tmp_path):
    def losses(device, ranks, **options):
        script = [ROOT / "examples/finetune.py", tmp_path / "text", "--model", tmp_path / "base"]
        flags = ["--output", tmp_path / f"tuned-{ranks}", "--seq", 8, "--lr", 0.01, "--steps", 3]
        job = meshwright("launch", *device, "-n", ranks, *script, *flags, **options)
        assert job.returncode == 0 and "switched off" not in job.stderr, job.stderr
        return [float(each) for each in re.findall(r"loss (\S+)", job.stdout)]

    saved(tmp_path / "base", "llama")
    (tmp_path / "text").write_text("The same words, again and again. " * 20)
    found = losses([], 2, env=standin.environment(guise))
    assert len(found) == 3 and found == pytest.approx(losses(["--device", "cpu"], 1), abs=1e-4)
