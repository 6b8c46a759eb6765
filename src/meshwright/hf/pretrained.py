"""Loading a Hugging Face model, each rank its own slices."""

from __future__ import annotations

import inspect
import os
from importlib.metadata import version
from typing import Any

import torch
from transformers import DynamicCache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from meshwright.capture.call import Arguments
from meshwright.capture.fingerprint import installed_fingerprint
from meshwright.errors import PlanError
from meshwright.hf import checkpoint, skeleton
from meshwright.hf.model import STATE, SplitPretrainedModel, context_length
from meshwright.hf.repository import HUB_OPTIONS, Repository
from meshwright.progress import Progress
from meshwright.runtime import job
from meshwright.runtime.module import engine_of
from meshwright.runtime.parallelize import planner_for, search_once, split
from meshwright.runtime.world import World
from meshwright.sharding.mesh import Mesh

_EXAMPLE_TOKENS = 4
"""Generating is mostly steps of few tokens, so the search minimises the time of a short call."""
_DEFAULT_SEQ = 256
_MODEL_SETTINGS = ("attn_implementation", "experts_implementation")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    dtype: torch.dtype | str | None = None,
    batch: int = 1,
    seq: int | None = None,
    model_class: Any = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    **options: Any,
) -> Any:
    """A Hugging Face model split over the job's ranks, with transformers' `generate`.

    `batch` and `seq` are the largest sizes that must fit in memory; any size can be run. `options` are those
    of `parallelize`, the hub's (`revision`, `token`, `local_files_only`, ...), `attn_implementation` and
    `experts_implementation`.
    """
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    repository = Repository(os.path.expanduser(name_or_folder), hub, trust_remote_code)
    options |= {"batch": batch, "seq": seq, "model_class": model_class, "shown": progress}
    return load(job.current(), repository, mesh, dtype, **options)


def load(
    world: World,
    repository: Repository,
    mesh: Mesh | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    batch: int = 1,
    seq: int | None = None,
    model_class: Any = None,
    shown: bool = False,
    compile: bool = False,
    **options: Any,
) -> Any:
    for name, size in (("batch", batch), ("seq", 1 if seq is None else seq)):
        if not isinstance(size, int) or size < 1:
            raise PlanError(f"{name}={size!r} is not a size. Use a whole number from 1 up.")
    settings = {name: options.pop(name) for name in _MODEL_SETTINGS if name in options}
    progress = Progress(shown and world.rank == 0)
    has_bfloat16 = world.supports_bfloat16()

    def prepare() -> tuple[Any, Any]:
        config = repository.config()
        stored = repository.tensors()
        chosen = skeleton.choose_dtype(dtype, config, stored, has_bfloat16)
        model = skeleton.build(repository, config, chosen, model_class, **settings)
        return model, checkpoint.match(model, stored, repository.name)

    with progress.stage(f"Reading {repository.name}"):
        model, sources = world.together(prepare)
    planner = planner_for(world, model, mesh, options)
    # Each step reads every weight and the cache holds whole sequences, so splitting the batch cannot help.
    if {"data", "fsdp"}.intersection(planner.options.strategies):
        raise PlanError(
            "from_pretrained keeps the batch whole, for the KV cache's sake. Use strategy 'auto' or 'tensor'."
        )
    if planner.options.search:
        planner.options = planner.options.with_auto_as("tensor")
    planner.progress = progress
    planner.key = _key(model, world) if world.rank == 0 else None
    seq = seq or min(_DEFAULT_SEQ, context_length(model.config) or _DEFAULT_SEQ)
    example, largest = (_first_call(model, world, batch, tokens) for tokens in (_EXAMPLE_TOKENS, seq))
    searched = search_once(world, planner, example, largest)
    split(world, planner, searched, sources, STATE, example, SplitPretrainedModel)
    engine_of(model).compiles = compile
    if batch == 1 and planner.options.memory is None:  # no size was asked for, so none is a surprise
        engine_of(model).planned_batch = None
    planner.progress = Progress()  # a later capture must not write into the middle of streamed text
    return model


def _first_call(model: Any, world: World, batch: int, tokens: int) -> Arguments:
    """The call with which `generate` starts on a prompt without padding."""
    parameters = inspect.signature(model.forward).parameters
    if model.config.is_encoder_decoder or not model.can_generate():
        return Arguments((), _example_inputs(model, batch, tokens), STATE, world.device.type)
    kwargs: dict[str, Any] = {"use_cache": True}
    if "position_ids" in parameters:
        kwargs["position_ids"] = torch.arange(tokens).unsqueeze(0)
    if "logits_to_keep" in parameters:
        kwargs["logits_to_keep"] = 1
    if model._supports_default_dynamic_cache():
        kwargs["cache"] = DynamicCache(config=model.config.get_text_config(decoder=True))
    ids = torch.zeros(batch, tokens, dtype=torch.long)
    kwargs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **kwargs)
    return Arguments((), {**kwargs, "return_dict": True}, STATE, world.device.type)


def _example_inputs(model: Any, batch: int, tokens: int) -> dict[str, torch.Tensor]:
    if model.main_input_name != "input_ids":
        raise PlanError(
            f"{type(model).__name__} takes {model.main_input_name}, whose shape its config does not give. "
            "Load it with transformers, and pass it to parallelize with an example call."
        )
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return {name: torch.zeros(batch, tokens, dtype=torch.long) for name in names}


def _key(model: Any, world: World) -> str | None:
    """Besides the model's code and state, transformers' behaviour depends on these."""
    switches = sorted((name, value) for name, value in os.environ.items() if name.startswith("TRANSFORMERS_"))
    attention = model.config._attn_implementation
    registered = [table.get(attention) for table in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)]
    unread = [getattr(part, name, None) for part in model.modules() for name in STATE.unread]
    digest = installed_fingerprint((model, registered), unread)
    return digest and repr((digest, version("transformers"), switches, world.device.type))
