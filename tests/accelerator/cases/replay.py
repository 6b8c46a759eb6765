"""Decoding as a graph: its results, what the user's callbacks see, its launches, and how it fails safe."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList

import meshwright as mw
from meshwright.hf import graph_steps, paged_cache
from meshwright.hf.compat import CACHE
from meshwright.runtime.graph_replay import GraphReplays
from meshwright.runtime.module import engine_of
from tests.accelerator import models, standin
from tests.accelerator.case import Skip, case
from tests.hf import tiny

LOGITS = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def load(folder, model_type="llama", dtype=torch.float32, **changes):
    """The unsplit model on this rank's device, and the split one."""
    path = models.saved(folder, model_type, **changes)
    return models.plain(path, dtype), mw.from_pretrained(path, dtype=dtype, progress=False)


def prompts():
    return [{name: each.to(mw.device()) for name, each in prompt.items()} for prompt in tiny.prompts()]


@contextlib.contextmanager
def watching():
    """Gives the replays that take place meanwhile, and the reasons that are given for the lack of them."""
    replays, reasons = [], []
    name = {"cuda": "CUDAGraph", "npu": "NPUGraph"}[mw.device().type]
    kind = getattr(torch.get_device_module(mw.device()), name)
    replay = kind.replay
    with (
        mock.patch.object(kind, "replay", lambda graph: replays.append(replay(graph))),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        yield replays, reasons
    for each in caught:
        if "not as a graph" in str(each.message):
            reasons.append(str(each.message))
        else:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


def assert_same_output(found, expected):
    assert_close(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, atol=2e-4, rtol=2e-4)


def assert_replays_rightly(plain, split, prompt, tokens, fewest_replays):
    with watching() as (replays, reasons):
        found = split.generate(**prompt, max_new_tokens=tokens, **LOGITS)
    assert not reasons and len(replays) >= fewest_replays, (reasons, len(replays))
    assert_same_output(found, plain.generate(**prompt, max_new_tokens=tokens, **LOGITS))


def assert_falls_back(plain, split, reason, **options):
    """With the right result, and one warning from one rank."""
    options |= {"max_new_tokens": 5, **prompts()[0], **LOGITS}
    with watching() as (_, reasons):
        for _ in range(2):
            assert_same_output(split.generate(**options), plain.generate(**options))
    assert len(reasons) == (mw.rank() == 0) and all(reason in each for each in reasons), reasons


@case()
def tokens_and_logits_are_the_unsplit_models(folder):
    plain, split = load(folder)
    for prompt, is_inference in zip(prompts()[:2], (True, False), strict=True):
        with torch.inference_mode(is_inference):
            assert_replays_rightly(plain, split, prompt, tokens=6, fewest_replays=4)


@case(on=("one",), seconds=180)
def windows_soft_caps_sinks_and_learnt_positions(folder):
    """With small pages, so that windows go round theirs and the cache has to grow."""
    with mock.patch.multiple(GraphReplays, page_size=4, least_room=1):
        for model_type in ("gemma2", "gpt_oss", "gpt2", "phi3"):
            assert_replays_rightly(*load(folder, model_type), prompts()[1], tokens=13, fewest_replays=9)


@case(on=("one",))
def longrope_changes_its_frequencies_in_mid_sequence(folder):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 6.4, "rope_theta": 1e4}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    path = folder / "longrope"
    tiny.save_tiny(path, "llama", num_hidden_layers=1, max_position_embeddings=64, rope_parameters=rope)
    split = mw.from_pretrained(str(path), dtype="float32", progress=False)
    assert_replays_rightly(models.plain(path), split, prompts()[0], tokens=8, fewest_replays=4)


@case(on=("one", "each"))
def under_autocast(folder):
    """The rotary embedding leaves keys in float32, while the values are in bfloat16."""
    models.require_bfloat16()
    (plain, split), prompt = load(folder), prompts()[1]
    with torch.autocast(mw.device().type, torch.bfloat16):
        with watching() as (replays, reasons):
            found = split.generate(**prompt, max_new_tokens=5, **LOGITS)
        narrow = models.logits_along(plain, prompt, found.sequences)
    exact = models.logits_along(plain, prompt, found.sequences)
    assert replays and not reasons, reasons
    assert (torch.stack(found.logits, 1) - exact).norm() <= 2 * (narrow - exact).norm()


@case(on=("one",))
def callbacks_that_write(folder):
    def overwriting(ids, scores):
        ids[:, 0] += 1
        return scores + torch.nn.functional.one_hot(ids[:, 0], scores.shape[1]) * 2

    def changing(ids, scores):
        split.lm_head.weight.detach().neg_()
        return torch.zeros(len(ids), dtype=torch.bool)

    plain, split = load(folder, num_hidden_layers=1)
    options = {"max_new_tokens": 5, "logits_processor": LogitsProcessorList([overwriting]), **LOGITS}
    assert_close(*(each.generate(**prompts()[0], **options).sequences for each in (split, plain)))
    with pytest.raises(mw.MeshwrightError, match="between two calls"):
        split.generate(**prompts()[0], max_new_tokens=5, stopping_criteria=StoppingCriteriaList([changing]))


class Witness:
    """A streamer, a logits processor and a stopping criterion, which notes all that it is given."""

    def __init__(self, length):
        self.events, self._length = [], length

    def put(self, tokens):
        self.events.append(("put", tokens.device.type, tokens.tolist()))

    def end(self):
        self.events.append(("end",))

    def process(self, ids, scores):
        self.events.append(("process", ids.device.type, ids.tolist(), scores.argmax(-1).tolist()))
        return scores

    def stop(self, ids, scores):
        self.events.append(("stop", ids.device.type, ids.tolist(), len(scores)))
        return torch.arange(len(ids), device=ids.device) + self._length <= ids.shape[1]


@case(on=("one", "each"))
def callbacks_and_random_numbers_are_as_in_transformers(folder):
    def generate(model, **options):
        witness = Witness(13)
        torch.manual_seed(3)
        output = model.generate(
            **prompts()[1],
            max_new_tokens=12,
            streamer=witness,
            logits_processor=LogitsProcessorList([witness.process]),
            stopping_criteria=StoppingCriteriaList([witness.stop]),
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        )
        return witness.events, output.sequences.tolist(), torch.rand(3, device=mw.device()).tolist()

    plain, split = load(folder)
    early = generate(plain)[1][2][10]
    for options in ({"eos_token_id": early}, {"do_sample": True, "top_k": 20, "temperature": 0.7}):
        with watching() as (replays, _):
            assert generate(split, **options) == generate(plain, **options)
        assert replays


@case(on=("shared",))
def rows_end_alone_and_the_cache_ends_without_the_step_too_many(folder):
    def two_turns(model, ends):
        cache = DynamicCache(config=model.config)
        prompt, options = prompts()[1], {"do_sample": False, "eos_token_id": ends, CACHE: cache}
        first = model.generate(**prompt, max_new_tokens=12, **options)
        length = cache.get_seq_length()
        mask = torch.nn.functional.pad(prompt["attention_mask"], (0, first.shape[1] - 9), value=1)
        return length, first, model.generate(first, attention_mask=mask, max_new_tokens=4, **options | LOGITS)

    plain, split = load(folder, "gemma2")  # its layers take turns with a sliding window and without
    tokens = plain.generate(**prompts()[1], max_new_tokens=6, do_sample=False)
    ends = [int(tokens[row, 12 + row]) for row in range(3)]
    found, expected = two_turns(split, ends), two_turns(plain, ends)
    assert found[0] == expected[0] < 20
    assert_close(found[1], expected[1])
    assert_same_output(found[2], expected[2])


@case(on=("shared",))
def what_cannot_be_replayed_says_why_once(folder):
    plain, split = load(folder)
    holed = torch.tensor([[1, 0, 1, 1, 1]], device=mw.device())
    assert_falls_back(plain, split, "more than padding", attention_mask=holed)
    assert_falls_back(plain, split, "beam search", num_beams=2)
    assert_falls_back(*load(folder, "mamba"), "more than the keys and values")


@case(on=("one", "each"))
def a_fault_on_one_rank_costs_only_speed(folder):
    step, attention = graph_steps.GraphSteps._step, paged_cache._attention
    plain, split = load(folder)
    is_faulty = mw.rank() == mw.world_size() - 1

    def waiting(steps):
        step(steps)
        torch.get_device_module(mw.device()).current_stream().synchronize()

    def wrong(steps):
        step(steps)
        steps.logits.add_(1)

    for fault, reason in ((waiting, "capturing the graph failed"), (wrong, "the graph gave another")):
        with mock.patch.object(graph_steps.GraphSteps, "_step", fault if is_faulty else step):
            assert_falls_back(plain, split, reason)
        torch.rand(1, device=mw.device())  # a spoilt capture can leave the generator unusable
        engine_of(split).replays.refusals.clear()
    assert_replays_rightly(plain, split, prompts()[0], tokens=5, fewest_replays=3)

    def unscaled(*args, scaling, **options):
        return attention(*args, scaling=1.0, **options)

    with mock.patch.object(paged_cache, "_attention", unscaled):
        assert_falls_back(*load(folder, "qwen2"), "paged attention gave another")


@case(on=("each",))
def launches_and_waits(folder):
    """The first tokens cost the same in a long run as in a short one."""
    if not standin.guise():
        raise Skip("Only the stand-in counts launches.")

    def counted(model, tokens, **options):
        with standin.counting() as counts:
            model.generate(**prompts()[0], max_new_tokens=tokens, **{"do_sample": False} | options)
        return counts

    sizes = {"num_key_value_heads": 2, "num_attention_heads": 4, "head_dim": 64}
    in_graph = []
    for layers in (2, 3):
        _, model = load(folder, dtype=torch.bfloat16, num_hidden_layers=layers, **sizes)
        counted(model, 4)
        short, long = counted(model, 4), counted(model, 8)
        assert sorted(long.launches) == sorted(short.launches + ["graph:replay"] * 4)
        assert len(long.waits) == len(short.waits) and len(long.late_waits) == len(short.late_waits) + 4
        in_graph.append((len(long.replayed) - len(short.replayed)) // 4)
    assert 0 < in_graph[1] - in_graph[0] <= 12, long.captured
    sampling = {
        "do_sample": True,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "eos_token_id": 0,
        "min_new_tokens": 8,
    }
    assert len(counted(model, 8, **sampling).waits) == len(counted(model, 4, **sampling).waits)
    return {"launches a layer": in_graph[1] - in_graph[0]}
