"""A checkpoint as a model whose parameters have no values, and where each value comes from."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from meshwright.distributed.world import World
from meshwright.errors import LoadError
from meshwright.hf import meta_model, quantization, weight_mapping
from meshwright.hf.adapter import Adapter
from meshwright.hf.arguments import PLANNING_OPTIONS, LoadArguments, require_known
from meshwright.hf.model_classes import adapted_class, concrete_class, likely_classes
from meshwright.hf.repository import HUB_OPTIONS, Repository
from meshwright.weights import meta_init
from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.sources import Source, from_rank_zero

_MOST_NAMED = 8


class Unloaded(NamedTuple):
    model: Any
    sources: dict[str, Source]
    adapter: Adapter | None


def read_model(
    world: World,
    name_or_folder: str | os.PathLike[str] | Repository,
    *,
    trains: bool = False,
    dtype: torch.dtype | str | None = None,
    model_class: Any = None,
    adapter: Any = None,
    **arguments: Any,
) -> Unloaded:
    """Every rank must call this. `arguments` are those of transformers' `from_pretrained`."""
    has_bfloat16 = world.supports_bfloat16()
    if isinstance(name_or_folder, Repository):
        repository = name_or_folder
    else:
        hub = {name: arguments.pop(name) for name in HUB_OPTIONS if name in arguments}
        is_trusted = bool(arguments.pop("trust_remote_code", False))
        repository = Repository(os.path.expanduser(name_or_folder), hub, is_trusted)
    parsed = LoadArguments.parse(arguments)
    repository = replace(repository, variant=parsed.variant, use_safetensors=parsed.use_safetensors)

    def read() -> Unloaded:
        base, saved = repository.base_and_adapter()
        if saved and adapter is not None:
            raise LoadError(
                f"{repository.name} is an adapter, and adapter= gives another. Leave that out, or name the "
                f"base model, {base.name}."
            )
        kind = model_class or (saved and adapted_class(saved))
        leeway = weight_mapping.Leeway(
            new_head=kind is not None and (trains or saved is not None),
            new_pooler=kind is not None,
            other_shapes=parsed.ignore_mismatched_sizes,
            fewer_layers=parsed.changes_config,
        )
        asked = parsed.torch_dtype if dtype is None else dtype
        model, sources = _matched(base, parsed, kind, leeway, asked, has_bfloat16, world.device.type)
        for name, parameter in model.train(trains).named_parameters():
            if name in sources:  # transformers thaws what it loads, even a table that the model froze
                parameter.requires_grad_(parameter.is_floating_point())
        new = _new_weights(model, sources)
        whole = Unloaded(model, sources | new, None)
        if saved or adapter is not None:
            lora = Adapter(model, saved or adapter, trains)
            whole = Unloaded(lora.model, lora.sources(whole.sources), lora)
        quantization.mark_stored(whole.model, whole.sources)
        if world.rank == 0:
            _warn_of_random(model, new, whole.sources)
        return whole

    return world.run_on_all(read)


def separate(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of planning, and the rest."""
    planning = {name: value for name, value in options.items() if name in PLANNING_OPTIONS}
    return planning, {name: value for name, value in options.items() if name not in planning}


def _matched(
    repository: Repository,
    arguments: LoadArguments,
    model_class: Any,
    leeway: weight_mapping.Leeway,
    dtype: Any,
    has_bfloat16: bool,
    device_type: str,
) -> tuple[Any, dict[str, Source]]:
    """The first of the likely classes whose weights the checkpoint holds."""
    config, settings = arguments.read_config(repository)
    kinds = [model_class] if model_class else likely_classes(config, repository)
    require_known(settings, config, concrete_class(kinds[-1], config))
    checkpoint = quantization.take_settings(config, repository)
    quantization.settle_dtype(config, repository, device_type)
    stored = repository.tensors(config)
    if checkpoint is None and any(key.endswith(".qweight") for key in stored):
        checkpoint = quantization.settings_apart(repository)
    stored = checkpoint.weights(stored) if checkpoint else stored
    dense = {name: each for name, each in stored.items() if not isinstance(each, QuantizedSource)}
    chosen = meta_model.choose_dtype(dtype, config, dense, has_bfloat16)

    def matched(kind: Any) -> tuple[Any, dict[str, Source]]:
        model = meta_model.build(repository, copy.deepcopy(config), chosen, kind, **settings)
        sources = weight_mapping.match(model, stored, repository.name, leeway, arguments.key_mapping)
        if model.can_generate() and arguments.generation_config is not None:
            model.generation_config = copy.deepcopy(arguments.generation_config)
        elif model.can_generate() and isinstance(model_class, type) and issubclass(kind, PreTrainedModel):
            # transformers' classes pass their arguments on to this config too, and its Auto classes do not.
            own = model.generation_config
            vars(own).update({name: each for name, each in arguments.others.items() if hasattr(own, name)})
        return model, sources

    for kind in kinds[:-1]:
        try:
            return matched(kind)
        except LoadError:
            continue
    return matched(kinds[-1])


def _new_weights(model: Any, stored: Container[str]) -> dict[str, Source]:
    """The parameters that the checkpoint lacks start as transformers would start them."""
    missing = {name: each for name, each in model.named_parameters() if name not in stored}
    return {
        name: from_rank_zero(each, functools.partial(_initial, model, name)) for name, each in missing.items()
    }


def _initial(model: Any, name: str) -> torch.Tensor:
    *path, own = name.split(".")
    modules = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner = [each for each in modules if isinstance(each, PreTrainedModel)][-1]
    try:
        return meta_init.initialized(modules[-1], owner._init_weights, [own])[own]()
    except LoadError:  # the model has no rule for it, and transformers would leave its memory as it found it
        return torch.zeros_like(model.get_parameter(name), device="cpu")


def _warn_of_random(model: Any, new: Mapping[str, Source], sources: Mapping[str, Source]) -> None:
    """Not of a table that the model computes and never saves, or of a head that an adapter brings."""
    used = {id(source) for name, source in sources.items() if ".original_module." not in name}
    computed = model._keys_to_ignore_on_save or ()
    if names := [name for name, source in new.items() if id(source) in used and name not in computed]:
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        warnings.warn(
            f"The checkpoint lacks {', '.join(names[:_MOST_NAMED])}{more}, which start at random.",
            stacklevel=1,
        )
