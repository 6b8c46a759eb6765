"""Generation on simulated ranks, against plain transformers."""

import copy

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.hf.compat import CACHE
from meshwright.planning import planner, solver
from meshwright.runtime.module import engine_of
from tests import helpers  # noqa: F401
from tests.hf.tiny import greedy, on_ranks, prompts, save_tiny, weight_bytes

LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 8,
    "rope_theta": 1e4,
    "factor": 16.0,
}
LONG_ROPE |= {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama", num_hidden_layers=2)


@pytest.mark.grid(keep="llama-4-changes1|mixtral|lfm2")
@pytest.mark.parametrize(
    ("model_type", "ranks", "changes"),
    [
        ("llama", 1, {}),
        ("llama", 4, {"tie_word_embeddings": True, "num_attention_heads": 3}),  # one rank has no head
        ("llama", 4, {"num_attention_heads": 8, "num_key_value_heads": 2}),
        ("llama", 3, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("gpt2", 4, {}),
        ("gpt_neox", 3, {}),
        ("phi3", 2, {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 8}),
        ("qwen3", 3, {}),
        ("gemma2", 2, {}),
        ("mixtral", 3, {}),
        ("falcon", 2, {}),
        ("bloom", 3, {}),
        ("lfm2", 2, {"full_attn_idxs": [1]}),
        ("mamba", 2, {}),
    ],
)
def test_greedy_tokens_and_logits_equal_one_process(tmp_path, model_type, ranks, changes):
    reference = save_tiny(tmp_path, model_type, **{"num_hidden_layers": 2} | changes)
    expected = greedy(reference)
    found = on_ranks(ranks, tmp_path, lambda each: (greedy(each), weight_bytes(each), engine_of(each).world))
    for results, held, world in found:
        assert_close(results, expected, atol=1e-4, rtol=1e-4)
        assert not world.has_pieces
        assert held <= (1 / ranks + 0.12) * weight_bytes(reference)


def test_new_lengths_need_no_capture_and_new_kinds_of_call_no_search(llama, monkeypatch):
    calls = []

    def counted(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (calls.append(name), original(*args))[1])

    counted(planner, "capture")
    counted(solver, "_optimize")

    def work(model):
        for length in (3, 9, 40, 70):
            model.generate(torch.ones(1, length, dtype=torch.long), max_new_tokens=length)
        so_far = list(calls)
        model.generate(**prompts()[1], max_new_tokens=4)
        return so_far

    # A prompt, a step, and a step over pages.
    assert on_ranks(2, llama[0], work)[0] == ["capture", "_optimize", "capture", "capture"]
    assert calls.count("_optimize") == 1


def test_the_kv_cache_is_split_and_can_be_continued(llama):
    ids = prompts()[0]["input_ids"]

    def work(model):
        cache = model(ids[:, :3])[CACHE]
        heads = cache.layers[0].keys.shape[1]
        return (
            model.generate(ids, max_new_tokens=4, **{CACHE: copy.deepcopy(cache)}),
            cache.get_seq_length(),
            heads,
        )

    expected = llama[1].generate(ids, max_new_tokens=4)
    results = on_ranks(4, llama[0], work)
    assert_close([result[:2] for result in results], [(expected, 3)] * 4)
    assert [heads for _, _, heads in results] == [1, 1, 1, 0]


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.3, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False, "repetition_penalty": 1.5},
        {"eos_token_id": list(range(0, 101, 3))},
    ],
    ids=str,
)
def test_options_give_what_one_process_gives_with_rank_zeros_seed(llama, options):
    def work(model, rank=None):
        torch.manual_seed(7 + (model._meshwright.world.rank if rank is None else rank))
        return model.generate(**prompts()[1], max_new_tokens=8, **options)

    assert_close(on_ranks(2, llama[0], work), [work(llama[1], 0)] * 2)


def test_a_plain_call_returns_the_loss_and_hidden_states(llama):
    ids = prompts()[1]["input_ids"]

    def work(model):
        output = model(ids, labels=ids, output_hidden_states=True)
        return output.loss, output.logits, output.hidden_states

    assert_close(on_ranks(2, llama[0], work), [work(llama[1])] * 2)


def test_generating_from_embeddings(llama):
    def work(model):
        return model.generate(
            inputs_embeds=model.get_input_embeddings()(prompts()[0]["input_ids"]), max_new_tokens=3
        )

    assert_close(on_ranks(2, llama[0], work), [work(llama[1])] * 2)


def test_ranks_stop_together_but_may_not_choose_apart(llama):
    ids = prompts()[0]["input_ids"]

    def stops_on_one_rank(model):
        def criterion(ids, scores):
            return torch.tensor([model._meshwright.world.rank == 1 and ids.shape[1] == 7])

        return model.generate(ids, max_new_tokens=9, stopping_criteria=[criterion]).shape[1]

    def chooses_apart(model):
        model.generate(ids, max_new_tokens=2, forced_eos_token_id=model._meshwright.world.rank)

    assert on_ranks(2, llama[0], stops_on_one_rank) == [7, 7]
    with pytest.raises(mw.MeshwrightError, match="chose different tokens"):
        on_ranks(2, llama[0], chooses_apart)


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        (3, {"cache_implementation": "static"}, "cache_implementation=.* cannot be used"),
        (3, {"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens=.* cannot be used"),
        (129, {}, "has 129 tokens, and this model's context holds 128"),
    ],
)
def test_what_cannot_work_is_refused_by_name(llama, length, options, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        on_ranks(
            2, llama[0], lambda model: model.generate(torch.ones(1, length, dtype=torch.long), **options)
        )
