"""LoRA through PEFT, on a copy of a model whose own weights take no memory."""

from __future__ import annotations

import copy
import json
import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch

from meshwright.errors import LoadError

_INDEPENDENT_STARTS = (True, False, "gaussian", "orthogonal")
"""The others read or change the model's whole weights."""
_UNSUPPORTED = {
    "layer_replication": "renumbers the model's layers",
    "alora_invocation_tokens": "works only through PEFT's own forward",
    "kasa_config": "changes the model's whole weights",
}

_Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]


class _Settings(msgspec.Struct):
    """PEFT checks no types, and would take the text "false" for true."""

    r: int
    lora_alpha: _Finite
    lora_dropout: _Finite
    rank_pattern: dict[str, int] | None
    alpha_pattern: dict[str, _Finite] | None
    use_rslora: bool
    use_dora: bool
    lora_bias: bool
    fan_in_fan_out: bool


def adapted(model: torch.nn.Module, adapter: Any, trains: bool) -> Any:
    """A `PeftModel`. Only the adapter's new parameters have values; see `is_placeholder`."""
    config = lora_config(adapter)
    config.inference_mode = not trains
    if config.target_modules == "all-linear":
        config.target_modules = _without_fused_experts(model) or config.target_modules
    placeholders: dict[int, Any] = {id(each): _placeholder(each) for each in model.parameters()}
    try:
        wrapper = _peft().get_peft_model(copy.deepcopy(model, placeholders), config)
    except (ValueError, TypeError, re.error) as error:
        reason = " ".join(str(error).split())[:300]
        raise LoadError(f"The adapter does not fit {type(model).__name__}: {reason}") from None
    if wrapper.active_peft_config.target_parameters:  # PEFT also makes them from the names of fused experts
        raise LoadError(
            "The adapter has target_parameters, or names fused experts, for which PEFT rebuilds a module in "
            'every call. Use target_modules="all-linear", or name the layers of attention. If the adapter is '
            "trained already, merge it with PEFT's merge_and_unload() and save the model."
        )
    return wrapper.train(model.training)


def _without_fused_experts(model: torch.nn.Module) -> set[str] | None:
    """For a model with such experts: the linear layers that PEFT would not take for them by their names."""
    owners = [path for path, part in model.named_modules() if _has_fused_experts(part)]
    if not owners:
        return None
    warnings.warn('target_modules="all-linear" leaves out the MLPs of a mixture of experts.', stacklevel=1)
    mixtures = {path.split(".")[-2] for path in owners if "." in path}
    paths = (path.split(".") for path, part in model.named_modules() if isinstance(part, torch.nn.Linear))
    return {".".join(each) for each in paths if any(map(str.isdigit, each)) and mixtures.isdisjoint(each)}


def _has_fused_experts(part: torch.nn.Module) -> bool:
    return hasattr(part, "num_experts") and any(each.ndim == 3 for each in part.parameters(recurse=False))


def is_placeholder(parameter: torch.Tensor) -> bool:
    """True too of what was copied or computed from one."""
    return parameter.numel() > 0 and bool(parameter[(0,) * parameter.ndim].isnan())


def _placeholder(parameter: torch.Tensor) -> torch.nn.Parameter:
    """On `meta`, PEFT would move the adapter there too, and lose its starting values."""
    value = torch.full(
        (), torch.nan if parameter.is_floating_point() else 0, dtype=parameter.dtype, device="cpu"
    )
    placeholder = torch.nn.Parameter(value.expand(parameter.shape), parameter.requires_grad)
    vars(placeholder).update(vars(parameter))
    return placeholder


def lora_config(adapter: Any) -> Any:
    peft = _peft()
    if isinstance(adapter, str | os.PathLike):
        adapter = _read_config(Path(adapter).expanduser() / "adapter_config.json")
    if not isinstance(adapter, peft.PeftConfig) or adapter.peft_type != "LORA":
        raise LoadError(
            f"adapter= is a {type(adapter).__name__}. Give a peft.LoraConfig, or a LoRA's folder."
        )
    faults = [f"{name} {reason}" for name, reason in _UNSUPPORTED.items() if getattr(adapter, name, None)]
    if adapter.init_lora_weights not in _INDEPENDENT_STARTS:
        faults.append(f"init_lora_weights={adapter.init_lora_weights!r} needs the whole weights in one place")
    if faults:
        raise LoadError(
            f"The adapter's {faults[0]}. Apply the adapter with PEFT, and pass the result to parallelize."
        )
    return copy.deepcopy(adapter)


def _read_config(file: Path) -> Any:
    if not file.is_file():
        raise LoadError(f"There is no {file}. Give the folder that PEFT's save_pretrained wrote.")
    reader = _peft().PeftConfig
    try:
        config = reader.from_pretrained(str(file.parent))
        if config.peft_type == "LORA":
            msgspec.convert(config, _Settings, from_attributes=True)
            # An earlier PEFT drops the settings that it does not know, and would compute something else.
            stored = json.loads(file.read_bytes())
            vars(config).update({name: stored.get(name) for name in _UNSUPPORTED.keys() - vars(config)})
    except Exception as error:
        reason = f"unknown peft_type {error}" if isinstance(error, KeyError) else error
        raise LoadError(
            f"{file} is not the config of an adapter ({reason}). Correct it, or save it again."
        ) from None
    return config


def _peft() -> Any:
    try:
        import peft
    except ImportError:
        raise LoadError("adapter= needs PEFT. Install it with: pip install 'meshwright[peft]'") from None
    return peft
