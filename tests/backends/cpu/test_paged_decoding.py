"""Longer generations on the CPU, which run over a paged cache, against the unsplit model."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.backends import paged_attention
from meshwright.backends.cpu import topk_head
from meshwright.hf.compat import CACHE
from meshwright.runtime.graph_replay import HostReplays
from tests.hf import tiny

TOKENS = 20


def generated(model, prompt, **options):
    output = model.generate(
        **prompt, max_new_tokens=TOKENS, output_logits=True, return_dict_in_generate=True, **options
    )
    return output.sequences, torch.stack(output.logits)


@pytest.mark.filterwarnings("error:Decoding launches")
@pytest.mark.grid(keep="llama|gemma2")
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "mistral", "gpt_oss", "qwen3_moe", "phi3"])
def test_every_step_attends_to_pages_in_the_interpreter(tmp_path, monkeypatch, interpreted, model_type):
    """The pages fill up, and windows go round theirs."""
    monkeypatch.setattr(HostReplays, "page_size", 4)
    monkeypatch.setattr(HostReplays, "least_room", 1)
    whole = tiny.save_tiny(tmp_path, model_type, num_hidden_layers=2)
    ids = torch.randint(2, tiny.VOCABULARY, (16, 4), generator=torch.Generator().manual_seed(0))
    prompts = [tiny.prompts()[1], {"input_ids": ids}]

    def work(model):
        return [generated(model, each) for each in prompts]

    assert_close(tiny.on_ranks(2, tmp_path, work), [work(whole)] * 2, atol=1e-4, rtol=1e-4)
    assert interpreted.count(paged_attention.TARGET) >= 2 * 2 * 2 * (TOKENS - 1)  # ranks, prompts, layers


@pytest.mark.parametrize("strategy", ["tensor", "fsdp"])
def test_a_model_that_is_split_for_training_generates_too(tmp_path, strategy):
    whole, prompt = tiny.save_tiny(tmp_path, "llama", num_hidden_layers=1), tiny.prompts()[1]
    actual = tiny.on_ranks(
        2, tmp_path, lambda model: generated(model.eval(), prompt), train=True, strategy=strategy
    )
    assert_close(actual, [generated(whole, prompt)] * 2, atol=1e-4, rtol=1e-4)


def test_what_a_user_may_do_between_steps(tmp_path, monkeypatch, interpreted):
    whole, pruned, product = (
        tiny.save_tiny(tmp_path, "llama", num_hidden_layers=1),
        [],
        topk_head._Coarse.product,
    )
    monkeypatch.setattr(topk_head, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(topk_head._Coarse, "product", lambda *args: pruned.append(1) or product(*args))

    def work(model):
        seen, prompt, mlp = [], tiny.prompts()[0], model.model.layers[0].mlp

        def meddles(ids, scores):
            if ids.shape[1] == 12:
                mlp.up_proj.weight.data = -mlp.up_proj.weight
            if ids.shape[1] == 16:
                mlp.down_proj.weight.mul_(3)
                seen.append(model(ids[:, :3]).logits)
            return torch.tensor([ids.shape[1] == 22])

        seen.append(model.generate(**prompt, max_new_tokens=TOKENS, stopping_criteria=[meddles]))
        torch.manual_seed(0)
        output = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=True, return_dict_in_generate=True)
        with torch.no_grad():
            return seen, output.sequences, model(output.sequences[:, -1:], **{CACHE: output[CACHE]}).logits

    assert_close(tiny.on_ranks(1, tmp_path, work), [work(whole)], atol=1e-4, rtol=1e-4)
    assert paged_attention.TARGET in interpreted and pruned


@pytest.mark.filterwarnings("error:Decoding launches")
@pytest.mark.grid(keep="bloom")
@pytest.mark.parametrize("model_type", ["bloom", "mamba", "deepseek_v3"])
def test_a_model_that_cannot_use_pages_keeps_its_own_cache(tmp_path, model_type):
    whole, prompt = tiny.save_tiny(tmp_path, model_type, num_hidden_layers=1), tiny.prompts()[0]
    actual = tiny.on_ranks(2, tmp_path, lambda model: generated(model, prompt))
    assert_close(actual, [generated(whole, prompt)] * 2, atol=1e-4, rtol=1e-4)


def test_heads_that_do_not_divide_evenly_still_leave_the_layers_in_one_run(tmp_path):
    """At this width, gathers and copies of the attention would share the weights out more evenly."""
    sizes = {"hidden_size": 960, "head_dim": 64, "num_attention_heads": 15, "num_key_value_heads": 5}
    tiny.save_tiny(tmp_path, "llama", num_hidden_layers=2, intermediate_size=2560, **sizes)

    def work(model):
        model.generate(**tiny.prompts()[0], max_new_tokens=TOKENS)
        return mw.program_of(model)

    for source in tiny.on_ranks(2, tmp_path, work):
        assert source.count(".all_reduce(") <= 2 * 2 + 2  # with the embedding's and the logits'
        assert source.count(".gather(") + source.count(".take(") <= 1
