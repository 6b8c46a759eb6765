"""The server's engine: its answers, its graphs, and a host that never waits. Rank 0 leads."""

from dataclasses import replace
from unittest import mock

import torch
import transformers

import meshwright as mw
from meshwright.backends import serving_defaults
from meshwright.distributed.init import current_job
from meshwright.serving import protocol
from tests.accelerator import models, standin
from tests.accelerator.case import case
from tests.accelerator.cases.host_waits import without_waits
from tests.accelerator.cases.replay import watching
from tests.serving.engines import (
    answer_in_turn,
    assert_as_unsplit,
    finish,
    new_tokens,
    prompts,
    serve_in,
    started,
)
from tests.serving.models import byte_tokenizer

PAGE = 8 if standin.guise() == "cuda" else 128
"""Triton's interpreter takes long over each token."""
SIZES = {"max_num_batched_tokens": PAGE, "max_num_seqs": 8, "kv_cache_memory": 4 << 20}


def saved(folder, model_type="llama"):
    changes = {} if model_type == "mamba" else {"max_position_embeddings": 256}
    path = models.saved(folder, model_type, vocab_size=258, **changes)
    if mw.rank() == 0:
        byte_tokenizer().save_pretrained(path)
    current_job().numbers(0)
    return path


def served(path, work, dtype="float32"):
    with mock.patch.object(
        serving_defaults, "_ACCELERATOR", replace(serving_defaults._ACCELERATOR, page_size=PAGE)
    ):
        return serve_in(current_job(), path, work, dtype=dtype, **SIZES)


def same_answers(path, lengths, is_paged=True):
    def work(service):
        assert service.engine.runs_ahead and bool(service.loaded.why_unpaged) != is_paged
        return answer_in_turn(service, prompts(lengths), 7, ignore_eos=True)

    if generations := served(path, work):
        assert_as_unsplit(models.plain(path), generations, 1e-3)
    return generations


@case(seconds=180)
def answers_are_the_unsplit_models(folder):
    """With a prompt in two chunks, a prefix that is reused, and graphs for 1, 2, 4 and 8 rows."""
    with watching() as (replays, _):
        generations = same_answers(saved(folder), (PAGE + 4, 1, PAGE + 3, 2, 2))
    assert len(replays) >= 4 and (mw.rank() or generations[2].reused == PAGE)


@case(on=("one",), seconds=300)
def windows_sinks_experts_and_latent_attention(folder):
    for model_type in ("gemma2", "gpt_oss", "deepseek_v3"):
        same_answers(saved(folder, model_type), (11, 3))


@case(on=("one",), seconds=180, warns="not as a graph")
def a_model_that_cannot_be_paged(folder):
    same_answers(saved(folder, "mamba"), (5, 5), is_paged=False)


@case(on=("one", "each"), seconds=180)
def the_host_never_waits(folder):
    """Once each size has its graph. In bfloat16, so that the vendor's paged attention takes part."""
    models.require_bfloat16()
    settings = [
        {},
        {"temperature": 0.8, "top_p": 0.9, "seed": 1},
        {"frequency_penalty": 1, "logprobs": 2, "echo": True},
    ]

    def answers(service):
        generations = []
        for prompt, own in zip(prompts((6, 5, 4)), settings, strict=True):
            generations += started(service, prompt=prompt, max_tokens=8, ignore_eos=True, **own)
            service.engine.step()
        return list(map(new_tokens, finish(service, generations)))

    def work(service):
        with watching() as (replays, _):
            first, before = answers(service), len(replays)
            with without_waits():
                assert answers(service) == first
        assert len(replays) - before == 7, "one launch for each step without a prompt"

    served(saved(folder), work, "bfloat16")


@case(on=("one", "each"))
def embeddings(folder):
    path, texts = folder / "encoder", prompts((5, 7, 12))
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 1}
    torch.manual_seed(0)
    plain = transformers.BertModel(transformers.BertConfig(vocab_size=258, **sizes)).eval()
    if mw.rank() == 0:
        plain.save_pretrained(path), byte_tokenizer().save_pretrained(path)
    current_job().numbers(0)

    def work(service):
        service.engine.submit(tasks := service.embed(protocol.EmbeddingBody(input=texts)))
        for task, text in zip(finish(service, tasks), texts, strict=True):
            expected = torch.nn.functional.normalize(plain(torch.tensor([text])).last_hidden_state.mean(1))[0]
            torch.testing.assert_close(torch.from_numpy(task.outputs[0].vector), expected, atol=1e-3, rtol=0)

    served(path, work)
