"""TRL's trainers, against the same script in one process."""

import copy
import functools
from unittest import mock

import peft
import pytest
import torch
import transformers

import meshwright as mw
from meshwright.planning.planner import Planner
from meshwright.weights.lazy import LazyParameter
from tests.trainers import scripts
from tests.trainers.scripts import (
    JOBS,
    ONE_JOB,
    STRATEGIES,
    arguments,
    assert_same,
    batch_for,
    held_share,
    on_rank_zero,
    outcome,
    texts,
)

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")


def sft(kind, model, folder, batch, changes=None, **options):
    rows = [datasets.Dataset.from_dict({"text": texts(count, count)}) for count in (28, 8)]
    args = arguments(trl.SFTConfig, folder, batch, eval_strategy="epoch", **changes or {})
    return kind(model, args=args, train_dataset=rows[0], eval_dataset=rows[1], **options)


def dpo(kind, model, folder, batch, changes=None, **options):
    columns = ("prompt", "chosen", "rejected")
    rows = [
        datasets.Dataset.from_dict({name: texts(count, count + seed) for seed, name in enumerate(columns)})
        for count in (28, 8)
    ]
    args = arguments(trl.DPOConfig, folder, batch, eval_strategy="epoch", **changes or {})
    return kind(model, args=args, train_dataset=rows[0], eval_dataset=rows[1], **options)


def kinds(method):
    return {"sft": (sft, trl.SFTTrainer), "dpo": (dpo, trl.DPOTrainer)}[method]


def trained(trainer):
    trainer.train()
    return outcome(trainer)


def adapter(has_lora):
    return {"peft_config": scripts.lora()} if has_lora == "lora" else {}


@functools.cache
def in_one_process(method, llama, has_lora, **changes):
    script, plain = kinds(method)
    return on_rank_zero(
        lambda: trained(script(plain, llama, f"{llama}-out", 6, changes, **adapter(has_lora)))
    )


def by_name(llama, out, method, has_lora, strategy):
    script, plain = kinds(method)
    expected = in_one_process(method, llama, has_lora)
    with (
        scripts.without_fallbacks(),
        mock.patch.object(LazyParameter, "_load", side_effect=AssertionError("a weight is read whole")),
        mock.patch.object(Planner, "follow", autospec=True, side_effect=Planner.follow) as captures,
    ):
        options = {"strategy": strategy} | adapter(has_lora)
        trainer = script(mw.trainer_class(plain), llama, out, batch_for(strategy), **options)
        assert_same(got := trained(trainer), expected)
        trainer.save_model()
    assert {call.args[3] for call in captures.call_args_list} <= {"", "model"}, "the backbone is one piece"
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        assert strategy == "data" or held_share(model) < 0.75
    saved = transformers.AutoModelForCausalLM.from_pretrained(llama if has_lora == "lora" else out)
    saved = peft.PeftModel.from_pretrained(saved, out) if has_lora == "lora" else saved
    torch.testing.assert_close(scripts.whole_weights(saved), got["weights"], rtol=0, atol=0)


@pytest.mark.grid(keep="3 shm-tensor-lora-dpo")
@pytest.mark.parametrize("method", ["sft", "dpo"])
@pytest.mark.parametrize("has_lora", ["full", "lora"])
@STRATEGIES
@JOBS
def test_a_model_given_by_name_trains_as_in_one_process(job, llama, tmp_path, method, has_lora, strategy):
    job(by_name, llama, tmp_path, method, has_lora, strategy)


def with_setting(llama, out, method, setting, strategy):
    script, plain = kinds(method)
    changes = {
        "packing": {"packing": True, "max_length": 16},
        "padding_free": {"padding_free": True, "max_length": None},
        "bf16": {"bf16": True},
        "precompute": {"precompute_ref_log_probs": True},
        "sync": {"sync_ref_model": True, "ref_model_sync_steps": 1},
    }[setting]
    expected = in_one_process(method, llama, "full", **changes)
    with scripts.without_fallbacks():
        trainer = script(mw.trainer_class(plain), llama, out, batch_for(strategy), changes, strategy=strategy)
        got = trained(trainer)
    if setting == "bf16":  # a near tie may fall the other way
        for log in (*got["logs"], *(expected := copy.deepcopy(expected))["logs"]):
            for name in [name for name in log if "accurac" in name]:
                del log[name]
    assert_same(got, expected, 3e-2 if setting == "bf16" else 2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case", ["sft packing", "sft padding_free", "sft bf16", "dpo bf16", "dpo precompute", "dpo sync"]
)
@STRATEGIES
@JOBS
def test_settings_of_trl(job, llama, tmp_path, case, strategy):
    job(with_setting, llama, tmp_path, *case.split(), strategy)


def given_as(llama, out, method, form, has_lora):
    script, plain = kinds(method)
    expected = in_one_process(method, llama, has_lora)
    if form == "plain":
        model, options = transformers.AutoModelForCausalLM.from_pretrained(llama), {"strategy": "fsdp"}
    else:
        model, options = mw.from_pretrained(llama, train=True, strategy="fsdp"), {}
    with scripts.without_fallbacks():
        trainer = script(
            mw.trainer_class(plain), model, out, batch_for("fsdp"), **options, **adapter(has_lora)
        )
        assert_same(trained(trainer), expected)
    assert held_share(model) < 0.75
    assert getattr(trainer, "ref_model", None) is None or held_share(trainer.ref_model) < 0.75


@pytest.mark.grid(keep="split-full-sft")
@pytest.mark.parametrize("method", ["sft", "dpo"])
@pytest.mark.parametrize("has_lora", ["full", "lora"])
@pytest.mark.parametrize("form", ["plain", "split"])
@ONE_JOB
def test_a_model_that_is_loaded_already(job, llama, tmp_path, method, form, has_lora):
    job(given_as, llama, tmp_path, method, form, has_lora)


def from_saved_adapter(llama, out, form):
    """DPO then copies the adapter, as its reference."""

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(llama)

    def reference():
        peft.get_peft_model(base(), scripts.lora()).save_pretrained(f"{out}/first")
        model = peft.PeftModel.from_pretrained(base(), f"{out}/first", is_trainable=True)
        return trained(dpo(trl.DPOTrainer, model, f"{out}/plain", 6))

    expected = on_rank_zero(reference)
    model, options = f"{out}/first", {"train": True, "strategy": "tensor"}
    if form == "from_pretrained":
        model, options = mw.from_pretrained(llama, adapter=model, **options), {}
    elif form == "parallelize":
        model = peft.PeftModel.from_pretrained(base(), model, is_trainable=True)
        model, options = (
            mw.parallelize(model, (torch.ones(2, 4).long(),), {"use_cache": False}, **options),
            {},
        )
    with scripts.without_fallbacks():
        assert_same(trained(dpo(mw.trainer_class(trl.DPOTrainer), model, out, 6, **options)), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", ["from_pretrained", "parallelize", "name"])
@ONE_JOB
def test_dpo_goes_on_from_an_adapter(job, llama, tmp_path, form):
    job(from_saved_adapter, llama, tmp_path, form)


def reward(completion_ids, **_):
    return [float(sum(each) % 7) for each in completion_ids]


def other_trainer(llama, out, method, strategy):
    def run(wrap, batch, **options):
        rows = {"prompt": texts(24, 0), "completion": texts(24, 1), "label": [True, False, False] * 8}
        if method == "kto":  # it pairs rows in chunks of the batch's size
            kind, args = trl.KTOTrainer, arguments(trl.KTOConfig, out, batch, gradient_accumulation_steps=1)
        else:  # it gathers rewards with Accelerate's free function
            changes = {
                "num_generations": 2,
                "max_completion_length": 4,
                "scale_rewards": "batch",
                "max_steps": 2,
            }
            kind, args = trl.GRPOTrainer, arguments(trl.GRPOConfig, out, batch, **changes)
            rows, options = {"prompt": rows["prompt"]}, options | {"reward_funcs": reward}
        return trained(
            wrap(kind)(llama, args=args, train_dataset=datasets.Dataset.from_dict(rows), **options)
        )

    expected = on_rank_zero(lambda: run(lambda kind: kind, 6))
    assert_same(run(mw.trainer_class, batch_for(strategy), strategy=strategy), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("method", "strategy"), [("kto", "fsdp"), ("grpo", "tensor")])
@ONE_JOB
def test_other_trainers_of_trl(job, llama, tmp_path, method, strategy):
    job(other_trainer, llama, tmp_path, method, strategy)


def merged(out, model_type):
    changes = {"tie_word_embeddings": True, "num_hidden_layers": 1}
    on_rank_zero(lambda: scripts.save_model(f"{out}/base", model_type, **changes))

    def run(kind, batch, **options):
        trainer = sft(kind, f"{out}/base", out, batch, {"max_steps": 2}, **adapter("lora"), **options)
        return trained(trainer) | {"merged": scripts.whole_weights(trainer.model.merge_and_unload())}

    expected = on_rank_zero(lambda: run(trl.SFTTrainer, 6))
    assert_same(run(mw.trainer_class(trl.SFTTrainer), batch_for("fsdp"), strategy="fsdp"), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@ONE_JOB
def test_an_adapter_is_merged_into_a_model_with_tied_embeddings(job, tmp_path, model_type):
    job(merged, tmp_path, model_type)


def with_plain_class(llama, out):
    for has_lora in ("full", "lora"):
        model = mw.from_pretrained(llama, train=True, strategy="tensor")
        with pytest.raises(mw.MeshwrightError, match=r"meshwright\.trainer_class\(SFTTrainer\)"):
            sft(trl.SFTTrainer, model, out, 2, **adapter(has_lora))


@ONE_JOB
def test_the_plain_class_is_refused(job, llama, tmp_path):
    job(with_plain_class, llama, tmp_path)
