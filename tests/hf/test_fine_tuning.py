"""PEFT's and transformers' methods that change a model, on a split one."""

import copy
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.planning.planner import Planner
from meshwright.runtime.parallelize import parallelize_in
from tests.hf.tiny import VOCABULARY, on_ranks, save_tiny, weight_bytes

IDS = torch.tensor([[3, 50, 7, 99, 4], [9, 8, 100, 2, 5]])


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def base(folder, model_type="llama", **changes):
    return save_tiny(folder / "base", model_type, num_hidden_layers=2, **changes)


def lora(**changes):
    return peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | changes)


@pytest.mark.grid(keep="tensor-True")
@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("strategy", ["tensor", "pipeline"])
def test_an_adapter_is_switched_off_and_merged(tmp_path, strategy, train):
    without = (plain := base(tmp_path))(IDS).logits
    (tuned := peft.get_peft_model(plain, lora())).save_pretrained(tmp_path / "lora")
    expected, sizes = tuned(IDS).logits, tuned.get_nb_trainable_parameters()

    def work(model):
        assert model.get_nb_trainable_parameters() == (sizes[0] * train, sizes[1])
        for _ in range(4):
            close(model(IDS).logits, expected)
            with model.disable_adapter():
                close(model(IDS).logits, without)
        twin = copy.deepcopy(model)
        with twin.disable_adapter():
            close((twin(IDS).logits, model(IDS).logits), (without, expected))
        merged = model.merge_and_unload()
        close(merged(IDS).logits, expected)
        assert weight_bytes(merged) < 0.75 * weight_bytes(plain)
        assert not hasattr(merged, "merge_and_unload")
        merged.save_pretrained(tmp_path / "merged")

    with mock.patch.object(Planner, "follow", autospec=True, side_effect=Planner.follow) as captures:
        on_ranks(3, tmp_path / "base", work, adapter=tmp_path / "lora", train=train, strategy=strategy)
    assert captures.call_count <= 5, "each position of the switch keeps its programs"
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(IDS).logits, expected)


@pytest.mark.grid(keep="dora")
@pytest.mark.parametrize(
    "changes",
    [{"use_dora": True}, {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["dora", "embeddings"],
)
def test_a_model_that_peft_has_wrapped_is_merged(tmp_path, changes):
    tuned = peft.get_peft_model(base(tmp_path), lora(**changes))
    expected = tuned(IDS).logits

    def work(world):
        model = parallelize_in(world, tuned, (IDS,), {}, None, None, {"train": True, "strategy": "fsdp"})
        model.merge_adapter()
        close(model(IDS).logits, expected)
        model.unmerge_adapter()
        close(model(IDS).logits, expected)
        close(model.merge_and_unload()(IDS).logits, expected)

    run_ranks(2, work)


def test_only_rank_zero_writes_a_state_dict_that_is_given(tmp_path):
    expected = base(tmp_path).state_dict()

    def work(model):
        model.save_pretrained(tmp_path / "saved", state_dict=mw.full_state_dict(model, rank=0))
        return load_file(tmp_path / "saved" / "model.safetensors")

    close(on_ranks(2, tmp_path / "base", work), [dict(expected)] * 2)


@pytest.mark.exhaustive
def test_peft_wraps_a_split_model_whose_layers_keep_no_sizes(tmp_path):
    expected = base(tmp_path, "gpt2")(IDS).logits

    def work(model):
        tuned = peft.get_peft_model(model.eval(), peft.LoraConfig(r=2, fan_in_fan_out=True))
        close(tuned(IDS).logits, expected)

    on_ranks(2, tmp_path / "base", work, train=True, strategy="tensor")


@pytest.mark.grid(keep="False-tensor")
@pytest.mark.parametrize(
    ("is_tied", "strategy", "tokens"),
    [(False, "tensor", 104), (True, "tensor", 100), (True, "fsdp", 104), (False, "pipeline", 100)],
)
def test_tokens_are_added_and_removed(tmp_path, is_tied, strategy, tokens):
    plain, ids = base(tmp_path, tie_word_embeddings=is_tied), (IDS + 3) % tokens
    rows = plain.get_input_embeddings().weight[:tokens].detach()

    def work(model):
        model(IDS, labels=IDS).loss.backward()
        model.zero_grad()
        table = model.resize_token_embeddings(tokens)
        assert table.num_embeddings == model.config.vocab_size == tokens
        assert strategy == "pipeline" or table.weight.numel() < 0.75 * rows.numel()
        close(mw.whole(table.weight)[: len(rows)], rows)
        loss = mw.forward_backward(model, ids, labels=ids)
        model.save_pretrained(tmp_path / "resized")
        return loss, {name: mw.whole(each.grad) for name, each in model.named_parameters()}

    results = on_ranks(3, tmp_path / "base", work, train=True, strategy=strategy)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "resized")
    (loss := saved(ids, labels=ids).loss).backward()
    close(results, [(loss, {name: each.grad for name, each in saved.named_parameters()})] * 3)


@pytest.mark.grid(keep="False-saved")
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="frozen"),
        pytest.param({"modules_to_save": ["embed_tokens", "lm_head"]}, id="saved"),
        pytest.param({"target_modules": ["embed_tokens", "lm_head", "q_proj"]}, id="targeted"),
        pytest.param({"trainable_token_indices": [VOCABULARY, VOCABULARY + 1]}, id="indices"),
    ],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_an_adapter_with_added_tokens_loads(tmp_path, is_tied, changes):
    plain, ids = base(tmp_path, tie_word_embeddings=is_tied), IDS + 2
    plain.resize_token_embeddings(VOCABULARY + 2, mean_resizing=False)
    tuned = peft.get_peft_model(plain, lora(**changes))
    with torch.no_grad():
        for each in filter(lambda each: each.requires_grad, tuned.parameters()):
            each += 0.1 * torch.randn_like(each)
    tuned.save_pretrained(tmp_path / "lora")

    def work(model):
        model.save_pretrained(tmp_path / "again")
        return model(ids).logits

    close(on_ranks(2, tmp_path / "base", work, adapter=tmp_path / "lora")[1], tuned(ids).logits)
    fresh = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    fresh.resize_token_embeddings(VOCABULARY + 2)
    close(peft.PeftModel.from_pretrained(fresh, tmp_path / "again")(ids).logits, tuned(ids).logits)
