"""The commands, on quantized models."""

import json

import peft
import pytest
import transformers

from tests.cli.test_plan import planned
from tests.hf.tiny import on_ranks, save_tiny, weight_bytes
from tests.quantization.checkpoints import FIXTURES, dense_model


def test_plan_fits_deepseek_v3_from_its_config(command, tmp_path):
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    config = transformers.DeepseekV3Config(num_hidden_layers=5, dtype="bfloat16")
    config.save_pretrained(tmp_path / "dense")
    config.quantization_config, config.dtype = settings, None
    config.save_pretrained(tmp_path / "fp8")
    flags = ("--mesh", "tp=8", "--hardware", "h100", "--strategy", "tensor", "--seq", 1)
    dense, fp8 = (planned(command, "plan", name, *flags) for name in ("dense", "fp8"))
    assert 0.5 < fp8["param_bytes"][0] / dense["param_bytes"][0] < 0.57
    assert "take 8.2 bits each" in fp8["notes"][-1]
    assert fp8["step_seconds"] < dense["step_seconds"]


def test_plan_gives_the_bytes_that_the_ranks_then_hold(command, tmp_path):
    save_tiny(tmp_path / "llama", "llama", num_hidden_layers=1, vocab_size=128, intermediate_size=256)
    flags = ("--mesh", "tp=1", "--strategy", "tensor", "--quantize", "int4")
    held = on_ranks(1, tmp_path / "llama", weight_bytes, quantize="int4")
    assert planned(command, "plan", "llama", *flags)["param_bytes"] == pytest.approx(held, rel=0.02)


@pytest.mark.grid(keep="adapter")
@pytest.mark.parametrize("kind", ["checkpoint", "quantize", "adapter"])
def test_verify_compares_with_the_dense_model_of_the_values(command, tmp_path, kind):
    save_tiny(tmp_path / "llama", "llama", num_hidden_layers=1)
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(dense_model(FIXTURES / "awq"), lora).save_pretrained(tmp_path / "lora")
    arguments = {
        "checkpoint": [FIXTURES / "mxfp4"],
        "quantize": ["llama", "--quantize", "int4"],
        "adapter": [FIXTURES / "awq", "--train", "--adapter", "lora"],
    }
    outcome = command("verify", *arguments[kind], "-n", 3, "--strategy", "tensor", "--json")
    assert outcome.code == 0, outcome.err
    assert 0 < json.loads(outcome.out)["output_error"] < 1e-4
