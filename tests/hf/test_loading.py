import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import meshwright as mw
from tests import helpers  # noqa: F401
from tests.hf.tiny import on_ranks, prompts, save_tiny, weight_bytes

IDS = prompts()[0]["input_ids"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama", num_hidden_layers=2, attention_bias=True, tie_word_embeddings=True)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a model")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("model_type", ["gpt2", "phi3", "mixtral"])
def test_the_ranks_together_read_an_indexed_checkpoint_about_once(tmp_path, monkeypatch, model_type):
    reference = save_tiny(tmp_path, model_type, max_shard_size="100KB", num_hidden_layers=2)
    assert (tmp_path / "model.safetensors.index.json").exists()
    counts, read = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: (counts.append(read(*args)), counts[-1])[1])
    results = on_ranks(3, tmp_path, lambda model: (weight_bytes(model), mw.full_state_dict(model)))
    assert sum(counts) == sum(held for held, _ in results) < 1.05 * weight_bytes(reference)
    assert_close(results[2][1], reference.state_dict(), atol=0, rtol=0)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}),
        lambda tensors: tensors.update({"lm_head.weight": tensors.pop("model.embed_tokens.weight")}),
        lambda tensors: tensors.update(
            {name.removeprefix("model."): tensors.pop(name) for name in list(tensors)}
        ),
        lambda tensors: tensors.update({name: tensor.half() for name, tensor in tensors.items()}),
        lambda tensors: tensors.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}),
        lambda tensors: tensors.update(
            {str(each): torch.ones(2, dtype=each) for each in (torch.uint16, torch.uint64, torch.complex64)}
        ),
    ],
    ids=["untied", "head only", "no prefix", "other dtype", "old buffer", "rare dtypes"],
)
def test_unusual_checkpoints_load_as_in_transformers(folder, edit):
    edit_weights(folder, edit)
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    assert_close(on_ranks(2, folder, lambda model: model(IDS).logits), [expected] * 2)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_and_the_index_load_as_editors_on_windows_save_them(tmp_path, encoding):
    expected = save_tiny(tmp_path, "llama", max_shard_size="100KB", num_hidden_layers=1)(IDS).logits
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_close(on_ranks(2, tmp_path, lambda model: model(IDS).logits), [expected] * 2)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("file", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_which_copy_of_a_weight_counts(folder, file):
    expected, key = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits.detach(), "model.norm.weight"
    weights = load_file(folder / "model.safetensors")
    save_file({key: weights[key]}, folder / file)
    save_file(weights | {key: torch.zeros(96)}, folder / "m.safetensors")
    index = {"weight_map": dict.fromkeys(weights, "m.safetensors") | {key: file}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.warns(UserWarning, match="holds two sets of weights"):
        on_ranks(1, folder, id)
    (folder / "model.safetensors").unlink()
    assert_close(on_ranks(2, folder, lambda model: model(IDS).logits), [expected] * 2)


def test_dtype_is_the_checkpoints_unless_asked(folder):
    configure(folder, dtype="bfloat16")
    expected = AutoModelForCausalLM.from_pretrained(folder)(IDS).logits
    assert_close(on_ranks(3, folder, lambda model: model(IDS).logits)[0], expected, atol=0.06, rtol=0.05)
    assert on_ranks(2, folder, lambda model: model.dtype, dtype="float64") == [torch.float64] * 2


def lose_a_shard(folder):
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    next(folder.glob("model-00002-*")).unlink()


def add_remote_code(folder):
    configure(
        folder,
        model_type="mine",
        auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"},
    )
    (folder / "mine.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: os.truncate(f / "model.safetensors", 50_000), "model.safetensors is truncated"),
        (lose_a_shard, r"model-00002-of-\d+.safetensors is missing"),
        (lambda f: (f / "config.json").unlink(), "not a folder with a config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json of .* not valid JSON.*line 1"),
        (lambda f: configure(f, model_type="unheard"), "unheard"),
        (lambda f: configure(f, model_type="t5", is_encoder_decoder=True), "do not match its config"),
        (
            lambda f: configure(f, intermediate_size=64),
            r"has shape \[100, 96\], and the config needs \[64, 96\]",
        ),
        (
            lambda f: configure(f, num_hidden_layers=3),
            r"do not match its config: it has no model\.layers\.2\.",
        ),
        (lambda f: configure(f, num_hidden_layers=1), r"it holds model\.layers\.1\..* the config leaves out"),
        (lambda f: configure(f, attention_bias=False), r"it holds .*bias, which the config leaves out"),
        (lambda f: configure(f, quantization_config={"quant_method": "hqq"}), "quantized with hqq"),
        (
            lambda f: edit_weights(f, lambda t: t.update({n: w.char() for n, w in t.items()})),
            "quantized .*int8",
        ),
        (add_remote_code, "--trust-remote-code"),
        (lambda f: configure(f, hidden_act="swoosh"), "hidden_act in its config.json is the unknown"),
        (lambda f: configure(f, head_dim=2**44), "host ran out of memory"),
        (lambda f: configure(f, intermediate_size=-1), "cannot be built from its config.json .*negative"),
        (
            lambda f: edit_weights(f, lambda t: t.update({n: w.cfloat() for n, w in t.items()})),
            "stored as torch.complex64, and the model's is torch.float32",
        ),
    ],
)
def test_a_bad_model_gets_one_short_message(folder, damage, message):
    damage(folder)
    with pytest.raises(mw.MeshwrightError, match=message) as refusal:
        on_ranks(2, folder, print)
    assert "\n" not in str(refusal.value) and not (folder / "ran").exists()
