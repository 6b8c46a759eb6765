"""State that a model updates in place stays split from the prompt on."""

import pytest
import torch
from transformers import StaticCache

import meshwright as mw
from meshwright.hf.compat import CACHE
from meshwright.planning import mutations
from meshwright.planning.reshards import moves
from meshwright.runtime.module import engine_of
from meshwright.sharding.layout import is_whole
from tests.hf.tiny import on_ranks, prompts, save_tiny

OPTIONS = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
MODELS = {
    "mamba": {"num_hidden_layers": 1},
    "mamba2": {"num_hidden_layers": 1, "num_heads": 12, "n_groups": 2, "state_size": 64, "chunk_size": 32},
    "qwen3_next": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}


def assert_state_stays_split(model, count):
    """In the latest step. No collective moves the state, or anything as large as one of its tensors."""
    engine = engine_of(model)
    placed, costs = engine.latest.placed, engine.planner.costs(engine.latest.graph)
    state = [each for each in placed.graph.inputs if each.name in placed.graph.written and each.ndim > 2]
    assert len(state) == count and not mutations.borrowed(placed)
    assert not any(is_whole(placed.sources[each.name]) for each in state)
    moved = [move.value for move in moves(placed, engine.mesh) if move.step.communicates]
    assert not {each.name for each in moved} & placed.graph.written
    assert not {costs.whole_bytes(each) for each in moved} & {costs.whole_bytes(each) for each in state}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("model_type", "ranks", "prompt"), [("mamba", 3, 1), ("mamba2", 2, 0), ("qwen3_next", 3, 0)]
)
def test_a_decoding_step_gathers_no_recurrent_state(tmp_path, model_type, ranks, prompt):
    expected = save_tiny(tmp_path, model_type, **MODELS[model_type]).generate(**prompts()[prompt], **OPTIONS)

    def work(model):
        output = model.generate(**prompts()[prompt], **OPTIONS)
        torch.testing.assert_close(output.logits, expected.logits, atol=1e-4, rtol=1e-4)
        assert_state_stays_split(model, 2)

    on_ranks(ranks, tmp_path, work)


def test_a_static_cache_holds_this_ranks_heads(tmp_path):
    def run(model):
        cache, ids = StaticCache(model.config, max_cache_len=11), prompts()[0]["input_ids"]
        with torch.no_grad():
            logits = [model(part, **{CACHE: cache}).logits for part in ids.split([3, 1, 1], 1)]
        return logits, cache.layers[0].keys.shape[1]

    def work(model):
        result = run(model)
        assert_state_stays_split(model, 2)
        return result

    expected, _ = run(save_tiny(tmp_path, "llama", num_hidden_layers=1))
    for (logits, heads), own in zip(on_ranks(2, tmp_path, work), (2, 1), strict=True):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        assert heads == own


def test_pinned_buffers_are_loaded_in_parts_and_saved_whole(tmp_path):
    """The router's bias is in the checkpoint, and the rotary frequencies are not."""
    plain = save_tiny(tmp_path / "in", "deepseek_v3", num_hidden_layers=2)
    bias = plain.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([0.3, -0.2, 0.1, 0.0]))
    plain.save_pretrained(tmp_path / "in")
    ids = prompts()[0]["input_ids"]

    def work(model):
        assert model.model.rotary_emb.inv_freq.shape == (2,)
        assert model.model.layers[1].mlp.gate.e_score_correction_bias.shape == (2,)
        model.save_pretrained(tmp_path / "out")
        return model(ids).logits

    pins = {"*.inv_freq": ("tp",), "*.e_score_correction_bias": ("tp",)}
    results = on_ranks(2, tmp_path / "in", work, mesh=mw.Mesh(tp=2), shard=pins)
    torch.testing.assert_close(results, [plain(ids).logits] * 2, atol=1e-4, rtol=1e-4)
    saved = type(plain).from_pretrained(tmp_path / "out")
    assert torch.equal(saved.model.layers[1].mlp.gate.e_score_correction_bias, bias)
