"""Fine-tuning a Hugging Face model, whole or through LoRA."""

import copy
import json

import peft
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import meshwright as mw
from tests.hf.tiny import on_ranks, save_tiny
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

BATCHES = zoo.batches("llama")
PROMPT = {"input_ids": BATCHES[0]["input_ids"][:2, :4], "max_new_tokens": 3, "do_sample": False}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("model_type", "strategy", "changes"),
    [("gpt2", "tensor", NO_DROPOUT), ("mixtral", "fsdp", {}), ("llama", "pipeline", {})],
)
@pytest.mark.filterwarnings("ignore:A step is one")
def test_a_model_trains_generates_and_is_saved_for_plain_transformers(
    tmp_path, model_type, strategy, changes
):
    whole = save_tiny(tmp_path / "base", model_type, num_hidden_layers=2, **changes).train()
    (tmp_path / "tuned").mkdir()
    (tmp_path / "tuned" / "model-00001-of-00002.safetensors").write_text("from an earlier save")

    def work(model):
        result = train(model, BATCHES[:2])
        model.save_pretrained(tmp_path / "tuned")
        return result, model.eval().generate(**PROMPT)

    results = on_ranks(2, tmp_path / "base", work, train=True, strategy=strategy, batch=5, seq=6)
    assert_all_equal(results, (train(whole, BATCHES[:2]), whole.eval().generate(**PROMPT)), 1e-4)
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict(),
        results[0][0][1],
        rtol=0,
        atol=0,
    )
    assert [each.name for each in (tmp_path / "tuned").glob("*.safetensors")] == ["model.safetensors"]


def test_a_model_from_parallelize_is_saved_too(tmp_path):
    model = zoo.build("phi3")
    training_on(2, model, BATCHES[0], lambda split: split.save_pretrained(tmp_path), strategy="tensor")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(("strategy", "extras"), [("tensor", {}), ("fsdp", {"modules_to_save": ["lm_head"]})])
def test_lora_trains_as_in_peft_and_its_folder_loads_in_both(tmp_path, strategy, extras):
    base = save_tiny(tmp_path / "base", "llama", num_hidden_layers=2)
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", **extras)

    def work(model):
        start = mw.full_state_dict(model)
        result = train(model, BATCHES[:2])
        model.save_pretrained(tmp_path / "lora")
        return start, result

    results = on_ranks(2, tmp_path / "base", work, train=True, strategy=strategy, adapter=config)
    whole = peft.get_peft_model(copy.deepcopy(base), config).get_base_model().train()
    whole.load_state_dict(results[0][0])
    assert_all_equal([result for _, result in results], train(whole, BATCHES[:2]), 1e-4)
    assert results[0][0]["model.layers.0.mlp.down_proj.lora_A.default.weight"].std() > 0

    def logits(model):
        return model(input_ids=PROMPT["input_ids"]).logits.detach()

    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "lora")
    assert_all_equal(
        [logits(loaded), *on_ranks(3, tmp_path / "base", logits, adapter=tmp_path / "lora")],
        logits(whole),
        1e-4,
    )


def test_an_adapter_with_trained_tokens_loads(tmp_path):
    base, ids = save_tiny(tmp_path / "base", "llama", num_hidden_layers=1), PROMPT["input_ids"]
    whole = peft.get_peft_model(base, peft.LoraConfig(trainable_token_indices=ids[0, :1].tolist()))
    for parameter in whole.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    whole.save_pretrained(tmp_path / "lora")
    logits = on_ranks(2, tmp_path / "base", lambda model: model(ids).logits, adapter=tmp_path / "lora")
    assert_all_equal(logits, whole(ids).logits, 1e-4)


def test_a_plan_with_an_adapter_counts_only_its_gradients():
    model, config = zoo.build("llama"), peft.LoraConfig(r=2, target_modules=["q_proj"])
    memory = mw.plan(model, (), BATCHES[0], mesh=mw.Mesh(x=1), train=True, adapter=config).summary().memory
    assert memory["optimizer state"] == [2 * 2 * (2 * 96 * 2) * 8] and not hasattr(model, "peft_config")


@pytest.mark.parametrize(
    ("adapter", "message"),
    [
        (peft.LoraConfig(target_modules=["absent"]), "does not fit"),
        (peft.LoraConfig(init_lora_weights="pissa"), "needs the whole weights"),
        (peft.LoraConfig(use_dora=True), "starts from the model's whole weights"),
        (peft.LoraConfig(layer_replication=[(0, 1)]), "layer_replication renumbers"),
        (peft.LoraConfig(alora_invocation_tokens=[5], task_type="CAUSAL_LM"), "PEFT's own forward"),
        ("kasa", "kasa_config changes"),
        (peft.LoraConfig(target_modules="("), "does not fit"),
        (peft.LoraConfig(target_parameters=["mlp.up_proj.weight"]), "has target_parameters"),
        (peft.IA3Config(), "Give a peft.LoraConfig"),
        ("absent", "There is no absent/adapter_config.json"),
        ("other", "is for another model"),
    ],
)
def test_an_adapter_that_cannot_be_used_is_refused(tmp_path, monkeypatch, adapter, message):
    monkeypatch.chdir(tmp_path)
    save_tiny("base", "llama", num_hidden_layers=1)
    peft.get_peft_model(zoo.build("llama"), peft.LoraConfig()).save_pretrained("other")
    (tmp_path / "kasa").mkdir()  # by hand, since not every PEFT knows this setting
    (tmp_path / "kasa/adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "kasa_config": {"beta": 0.1}})
    )
    with pytest.raises(mw.MeshwrightError, match=message):
        on_ranks(1, "base", id, adapter=adapter)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"use_rslora": "false"}, r"Expected `bool`, got `str` - at `\$.use_rslora`"),
        ({"lora_alpha": float("nan")}, "lora_alpha"),
        ({"r": "8"}, "Expected `int`"),
        ({"peft_type": "lora"}, "unknown peft_type 'lora'"),
    ],
)
def test_a_wrong_value_in_an_adapters_config_is_named(tmp_path, edit, message):
    peft.LoraConfig().save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(mw.MeshwrightError, match=f"adapter_config.json .*{message}"):
        mw.plan(zoo.build("llama"), (), BATCHES[0], mesh=mw.Mesh(x=1), adapter=tmp_path)


def test_a_checkpoint_trains_as_its_own_class_or_under_a_new_head(tmp_path):
    whole, batch = zoo.build("bert"), zoo.batch("bert")
    whole.save_pretrained(tmp_path)
    assert_all_equal(
        on_ranks(2, tmp_path, lambda model: model(**batch).loss, train=True), whole(**batch).loss
    )

    def work(model):
        return train(model, [batch | {"labels": torch.arange(5) % 3}])

    options = {"model_class": AutoModelForSequenceClassification, "num_labels": 3}
    with pytest.warns(UserWarning, match="lacks bert.pooler.dense.weight, .* classifier.bias"):
        first, second = on_ranks(2, tmp_path, work, train=True, strategy="data", **options)
    assert_all_equal([first], second, 0)
    assert first[1]["classifier.weight"].shape == (3, 24) and first[0][0][0] == pytest.approx(1.1, abs=0.1)
