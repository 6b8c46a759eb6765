import re

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import ROOT, launch_on_cpu
from tests.hf.tiny import save_tiny


@pytest.mark.exhaustive
def test_the_fine_tuning_example_resumes_on_other_ranks_and_saves_a_model(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    save_tiny(
        tmp_path / "base", "llama", vocab_size=len(tokenizer), num_hidden_layers=1, tie_word_embeddings=True
    )
    tokenizer.save_pretrained(tmp_path / "base")
    (tmp_path / "text").write_text("The same words, again and again. " * 20)
    flags = [
        "--model",
        tmp_path / "base",
        "--output",
        tmp_path / "tuned",
        "--seq",
        8,
        "--lr",
        0.01,
        "--steps",
    ]
    losses = []
    for ranks, steps in ((2, 2), (1, 4)):
        job = launch_on_cpu(ranks, ROOT / "examples/finetune.py", tmp_path / "text", *flags, steps)
        assert job.returncode == 0, job.stderr
        losses += map(float, re.findall(r"loss (\S+)", job.stdout))
    assert len(losses) == 4 and losses == sorted(losses, reverse=True)
    ids = AutoTokenizer.from_pretrained(tmp_path / "tuned")(
        "The same words, again and again.", return_tensors="pt"
    ).input_ids
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")(ids, labels=ids).loss < losses[1]
