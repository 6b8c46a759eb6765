"""The sampler against transformers' logits processors."""

import pytest
import torch
from transformers import generation

from meshwright.backends.transfers import BLOCKING
from meshwright.hf.detokenizer import Detokenizer
from meshwright.serving.generation import Generation, SamplingParams
from meshwright.serving.sampler import Sampler
from meshwright.serving.scheduler import Work
from meshwright.serving.stop_strings import StopStrings
from tests.serving.models import byte_tokenizer

TOKENIZER = byte_tokenizer()
SAMPLER = Sampler(BLOCKING, torch.device("cpu"))


def request(prompt=(1,), choice=0, **params):
    return Generation(
        list(prompt), SamplingParams(max_tokens=10**6, **params), Detokenizer(TOKENIZER), choice
    )


def step(generations, logits):
    outcomes = SAMPLER([Work(each, 0, 1, 1, True) for each in generations], logits).outcomes()
    for each, outcome in zip(generations, outcomes, strict=True):
        each.receive(outcome)
    return [each.token for each in outcomes]


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [generation.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [generation.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [generation.TopKLogitsWarper(1)]),
        ({"min_p": 0.1}, [generation.MinPLogitsWarper(0.1)]),
        ({"top_k": 6, "top_p": 0.8}, [generation.TopKLogitsWarper(6), generation.TopPLogitsWarper(0.8)]),
    ],
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_draws_from(params, warpers):
    logits, draws = torch.randn(1, 23) * 1.5, 8000
    expected = generation.LogitsProcessorList(warpers)(None, logits / 1.3).softmax(1)[0]
    generations = [request(choice=index, seed=5, temperature=1.3, **params) for index in range(400)]
    tokens = [step(generations, logits.expand(400, -1)) for _ in range(draws // 400)]
    shares = torch.tensor(tokens).flatten().bincount(minlength=23) / draws
    assert ((shares - expected).abs() <= 4.5 * (expected * (1 - expected) / draws).sqrt()).all()


def test_neither_the_batch_nor_rounding_changes_a_seeded_answer():
    params = {"seed": -7, "temperature": 1.0}
    alone, crowded = request(**params), request(**params)
    others = [request(temperature=0.5, top_k=3), request(), request(temperature=2.0, top_p=0.5, logprobs=3)]
    for _ in range(60):
        logits = torch.randn(4, 30_000)
        step([alone], logits[1:2])
        step([others[0], crowded, *others[1:]], logits + 1e-4 * torch.randn_like(logits))
    assert alone.tokens == crowded.tokens and len(set(alone.tokens)) > 50


def test_penalties_and_biases():
    logits, prompt = torch.randn(1, 12), [3, 4]
    settings = {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.4}
    ours, history = request(prompt, logit_bias={5: 1.5, 2: -100.0}, **settings), []
    for _ in range(40):
        scores = generation.RepetitionPenaltyLogitsProcessor(1.4)(torch.tensor([prompt + history]), logits)[0]
        counts = torch.tensor(history, dtype=torch.long).bincount(minlength=12)
        scores = scores - 0.3 * (counts > 0) - 0.2 * counts + 1.5 * (torch.arange(12) == 5)
        history.append(int(scores.index_fill(0, torch.tensor(2), -100).argmax()))
        assert step([ours], logits) == history[-1:]


def test_the_end_is_banned_until_min_tokens():
    ours = request(min_tokens=2, end_tokens=frozenset({7}))
    assert [step([ours], torch.arange(8.0)[None])[0] for _ in range(3)] == [6, 6, 7] and ours.is_done


@pytest.mark.parametrize("size", [1, 2, 5, 100])
@pytest.mark.parametrize(
    ("stops", "expected"), [(["aab"], "x a"), (["b y", "ab"], "x aa"), (["yz!"], None), (["q", "x"], "")]
)
def test_a_stop_string_is_found_however_the_text_is_cut(stops, expected, size):
    text, finder, passed = "x aaab yz", StopStrings(stops, keeps_stop=False), ""
    for start in range(0, len(text), size):
        passed += "" if finder.is_met else finder.passed(text[start : start + size])
    assert (passed, finder.held) == ((expected, "") if expected is not None else ("x aaab ", "yz"))
