"""A model whose checkpoint is quantized. It is built as the dense one, with a mark on each such weight."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from meshwright.hf import weight_mapping
from meshwright.hf.repository import Repository
from meshwright.quantization.layers import QUANTIZATION, layers_of
from meshwright.weights.names import named_weights
from meshwright.weights.quantized.checkpoint import QuantizedCheckpoint
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source

_SETTINGS = ("quantization_config", "compression_config")
_OWN_FILE = "quantize_config.json"


def take_settings(config: Any, repository: Repository) -> QuantizedCheckpoint | None:
    """Takes them out of the config, or transformers and PEFT would look for the format's own layers."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(each).pop(name, None) for each in holders for name in _SETTINGS]
    if (settings := next(filter(None, found), None)) is None:
        return None
    return QuantizedCheckpoint(
        repository.name, settings.to_dict() if hasattr(settings, "to_dict") else settings
    )


def settings_apart(repository: Repository) -> QuantizedCheckpoint | None:
    """Older GPTQ checkpoints have them in a file of their own."""
    with repository.explained(_OWN_FILE):
        if repository.gguf or (file := repository.optional_file(_OWN_FILE)) is None:
            return None
        return QuantizedCheckpoint(repository.name, {"quant_method": "gptq"} | json.loads(file.read_bytes()))


def settle_dtype(config: Any, repository: Repository, device_type: str) -> None:
    """A quantized GGUF file does not say what to compute in. On CPUs float32 is about as fast as any."""
    if repository.gguf and config.dtype is None:
        config.dtype = torch.float32 if device_type == "cpu" else torch.bfloat16


def mark_stored(model: Any, sources: Mapping[str, Source]) -> None:
    """A weight that is trained, as the copy of a head beside an adapter is, is dequantized instead."""
    for name, weight in named_weights(model).items():
        if isinstance(source := sources.get(name), QuantizedSource) and ".modules_to_save." not in name:
            vars(weight)[QUANTIZATION], weight.requires_grad = source, False


def mark_planned(model: Any, checkpoint: QuantizedCheckpoint | None, repository: Repository) -> None:
    """From the config alone. Of a GGUF file the header is read, which gives each tensor's type."""
    if repository.gguf:
        mark_stored(model, weight_mapping.match(model, repository.tensors(), repository.name))
    if checkpoint is None:
        return
    towers = _towers(model)
    for name, layer in layers_of(model).items():
        # The lists of what to leave out name the experts one by one.
        named = layer._replace(path=f"{layer.path}.0.down_proj") if layer.kind == "experts" else layer
        is_skipped = checkpoint.method in ("gptq", "awq") and name.startswith(towers)
        if not is_skipped and (encoding := checkpoint.encoding_of(named)):
            weight = model.get_parameter(name)
            vars(weight)[QUANTIZATION], weight.requires_grad = encoding, False


def _towers(model: torch.nn.Module) -> tuple[str, ...]:
    """The parts for images and sound, which are not calibrated."""
    configs = [getattr(model.config, name, None) for name in ("vision_config", "audio_config")]
    parts = ((path, getattr(part, "config", model)) for path, part in model.named_modules())
    return tuple(f"{path}." for path, config in parts if any(config is each for each in configs))
