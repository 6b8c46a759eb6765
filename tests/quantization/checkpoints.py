"""The checkpoints that each format's own library wrote, and the dense models of quantized values."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.hf.reading import read_model
from meshwright.weights.quantized.source import QuantizedSource
from tests.hf.tiny import on_ranks

FIXTURES = Path(__file__).with_name("fixtures")
CASES = sorted(each.parent.name for each in FIXTURES.glob("*/truth.json"))
IDS = torch.tensor([[3, 50, 7, 59, 4], [9, 8, 60, 2, 5]])


def close(found, wanted, tolerance=1e-4):
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance)


def truth(case):
    return json.loads((FIXTURES / case / "truth.json").read_text())


def sources_in(folder):
    return run_ranks(1, lambda world: read_model(world, folder).sources)[0]


def quantized_in(folder):
    return {name: each for name, each in sources_in(folder).items() if isinstance(each, QuantizedSource)}


def dense_model(folder, **options):
    """Plain transformers, with the values that one rank loads."""
    config = AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.load_state_dict(on_ranks(1, folder, mw.full_state_dict, dtype="float32", **options)[0])
    return model.eval()


def edited(case, folder, settings=None, tensors=None):
    """A copy, after `settings` has changed its `quantization_config` and `tensors` its weights."""
    folder = shutil.copytree(FIXTURES / case, folder / case, dirs_exist_ok=True)
    if settings:
        config = json.loads((folder / "config.json").read_text())
        settings(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))
    if tensors:
        tensors(stored := load_file(FIXTURES / case / "model.safetensors"))
        save_file(stored, folder / "model.safetensors")
    return folder
