"""A checkpoint as a model whose parameters have no values, and where each value comes from."""

from __future__ import annotations

import copy
import inspect
import os
import warnings
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch

from meshwright.distributed.world import World
from meshwright.errors import LoadError, PlanError
from meshwright.hf import meta_model, weight_mapping
from meshwright.hf.adapter import Adapter
from meshwright.hf.model_classes import likely_classes
from meshwright.hf.repository import HUB_OPTIONS, Repository
from meshwright.planning.options import Options
from meshwright.weights import meta_init
from meshwright.weights.sources import Source, from_rank_zero

_MODEL_SETTINGS = ("attn_implementation", "experts_implementation")
_HEAD_SETTINGS = ("num_labels", "id2label", "label2id", "problem_type")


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
        is_trusted = arguments.pop("trust_remote_code", False)
        repository = Repository(os.path.expanduser(name_or_folder), hub, is_trusted)
    settings = {name: arguments.pop(name) for name in _MODEL_SETTINGS if name in arguments}
    head = {name: arguments.pop(name) for name in _HEAD_SETTINGS if name in arguments}
    if arguments:
        raise PlanError(f"The option {next(iter(arguments))}= is not available.")

    def read() -> Unloaded:
        config = repository.config()
        stored = repository.tensors()
        chosen = meta_model.choose_dtype(dtype, config, stored, has_bfloat16)
        for name, value in head.items():
            setattr(config, name, value)
        kinds = [model_class] if model_class else likely_classes(config, repository)
        for kind in kinds:
            try:
                model = meta_model.build(repository, copy.deepcopy(config), chosen, kind, **settings).train(
                    trains
                )
                sources = weight_mapping.match(
                    model, stored, repository.name, trains and model_class is not None
                )
                break
            except LoadError:
                if kind is kinds[-1]:
                    raise
        for name, parameter in model.named_parameters():
            if name in sources:  # transformers thaws what it loads, even a table that the model froze
                parameter.requires_grad_(parameter.is_floating_point())
        sources |= _new_head(world, model, sources)
        if adapter is None:
            return Unloaded(model, sources, None)
        lora = Adapter(model, adapter, trains)
        return Unloaded(lora.model, lora.sources(sources), lora)

    return world.run_on_all(read)


def separate(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of planning, and the rest."""
    own = inspect.signature(Options.parse).parameters
    planning = {name: value for name, value in options.items() if name in own}
    return planning, {name: value for name, value in options.items() if name not in own}


def _new_head(world: World, model: Any, stored: Container[str]) -> dict[str, Source]:
    """The parameters that the checkpoint lacks start as transformers would start them."""
    sources = {}
    for name, parameter in model.named_parameters():
        if name not in stored:
            path, _, own = name.rpartition(".")
            (make,) = meta_init.initialized(model.get_submodule(path), model._init_weights, [own]).values()
            sources[name] = from_rank_zero(parameter, make)
    if sources and world.rank == 0:
        warnings.warn(f"The checkpoint lacks {', '.join(sources)}, which start at random.", stacklevel=1)
    return sources
