"""A sample of the sweep, the models that branch on values or keep state, and the sweep's own judgement."""

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from tests.hf.tiny import greedy, on_ranks, save_tiny, weight_bytes
from tests.oracle import Net, X
from tests.sweep import transformers_models, trial
from tests.sweep.catalogue import row_of
from tests.sweep.rows import Row, append_row, read_rows
from tests.sweep.subject import NotBuilt, checked_subject
from tests.sweep.table import MARK, write_table

DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.grid(keep="/vit$")
@pytest.mark.parametrize(
    "key",
    [
        *(f"transformers/{name}" for name in ("vit", "whisper", "t5", "llava", "bit", "radio", "hiera")),
        "diffusers/stable-diffusion",
        "diffusers/flux",
    ],
)
def test_an_architecture_works(key):
    row = row_of(key)
    assert row.outcome == "works", row


@pytest.mark.grid(keep="longformer")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "longformer", "switch_transformers", "rwkv"])
def test_a_model_that_branches_on_values_or_keeps_state_is_split(name):
    subject = transformers_models.subject(name)
    row = Row("transformers", name, **trial.trial(subject, ranks=[2]))
    assert row.outcome == "works", row
    assert row.generates == (name != "longformer")


@pytest.mark.grid(keep="2")
@pytest.mark.parametrize("ranks", [2, 3])
def test_dynamic_rope_grows_past_its_original_length_and_shrinks_again(tmp_path, ranks):
    """One prompt passes the length while it generates, one starts past it, and one stays short."""
    changes = {"num_hidden_layers": 1, "rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 8}
    reference = save_tiny(tmp_path, "llama", **changes)

    def script(model):
        with torch.no_grad():
            logits = [model(torch.arange(2, length)[None]).logits for length in (7, 22, 14, 6)]
        return logits, greedy(model)

    expected = script(reference)
    for results, held in on_ranks(ranks, tmp_path, lambda model: (script(model), weight_bytes(model))):
        assert_close(results, expected, atol=1e-4, rtol=1e-4)
        assert held <= (1 / ranks + 0.12) * weight_bytes(reference)


@pytest.mark.parametrize("fault", ["output", "gradient"])
def test_the_trial_finds_a_small_fault(monkeypatch, fault):
    def faulty(*args):
        split = parallelize_in(*args)
        if fault == "output":
            mw.local(split[1].bias).data += 1e-3
        else:
            split[0].weight.register_hook(lambda gradient: gradient * 1.01)
        return split

    parallelize_in = trial.parallelize_in
    subject = checked_subject(
        lambda: torch.nn.Sequential(Net().up, Net().down), {"input": X}, {"input": X[:3]}
    )
    assert trial.trial(subject)["verdict"] == "equal"
    monkeypatch.setattr(trial, "parallelize_in", faulty)
    assert trial.trial(subject)["verdict"] == "wrong"


def test_a_model_that_fails_unsplit_is_not_built():
    with pytest.raises(NotBuilt, match="shapes cannot be multiplied"):
        checked_subject(lambda: torch.nn.Linear(3, 3), {"input": X}, {"input": X})


def test_the_table_counts_each_architectures_last_result(tmp_path):
    path, page = tmp_path / "rows.jsonl", tmp_path / "models.md"
    for row in (
        Row("timm", "a", "crashed"),
        Row("timm", "a", "equal", share=0.5, versions={"timm": "1.0"}),
        Row("timm", "b", "equal", share=0.8),
        Row("timm", "c", "wrong", gaps=["generate"]),
        Row("timm", "d", "equal", share=0.5, gaps=["generate"]),
        Row("timm", "e", "not built"),
    ):
        append_row(path, row)
    page.write_text(f"Text.\n\n{MARK}\n\nAn old table.")
    write_table(page, read_rows(path).values(), untried=["timm/f"])
    text = page.read_text()
    assert text.startswith("Text.") and "An old table" not in text
    assert "| timm 1.0 | 5 | 3 | 1 (33.3%) | 1 | 0 | 1 |" in text
    assert "not built: `e`" in text and "not been tried: `f`" in text
