"""A trainer's checkpoints, in transformers' own format. All ranks gather, and rank 0 writes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from meshwright.capture.patching import replaced
from meshwright.distributed.init import current_job
from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import LoadError
from meshwright.hf import weight_mapping
from meshwright.hf.fine_tuning import whole_state_to_save
from meshwright.hf.repository import Repository
from meshwright.hf.trainers.accelerator import mapping_files
from meshwright.runtime.deferred import is_deferred
from meshwright.runtime.module import giving_shards
from meshwright.weights import lazy
from meshwright.weights.export import write_folder
from meshwright.weights.names import changeable_weights, named_weights
from meshwright.weights.shard import shard_in
from meshwright.weights.sources import Source
from meshwright.weights.spill import spilling_to

Base: Any = object


class Checkpoints(Base):
    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Every rank must call this."""
        current_job().require_all_ranks("save_model", WAIT_SECONDS)
        with spilling_to(target := output_dir or self.args.output_dir):
            state = whole_state_to_save(current_job(), self.model)
        self._write(target, lambda folder: self._save(folder, state_dict=state))
        with replaced(self, "_save", lambda *_, **__: None):  # what is left is to push to the hub
            super().save_model(output_dir, *args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with spilling_to(output_dir):
            state = self.optimizer.state_dict(keeps=current_job().rank == 0)
        with replaced(self.optimizer, "state_dict", lambda: state):
            self._write(output_dir, super()._save_optimizer_and_scheduler)

    def _save_rng_state(self, output_dir: str) -> None:
        self._write(output_dir, super()._save_rng_state)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        load = functools.partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._load_weights(resume_from_checkpoint, load)

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint, super()._load_best_model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with mapping_files():
            super()._load_optimizer_and_scheduler(checkpoint)

    def _write(self, folder: str, write: Callable[[str], object]) -> None:
        with giving_shards():
            write_folder(current_job(), folder, write)

    def _load_weights(self, folder: str, load_state_dict: Callable[[], None]) -> None:
        """A model of transformers' own may have saved its weights under other names, or in other shapes."""
        world, model = current_job(), self.model
        has_adapter = os.path.isfile(os.path.join(folder, ADAPTER_CONFIG_NAME))
        with giving_shards(), mapping_files():
            if isinstance(model, PreTrainedModel) and not has_adapter:
                _fill(model, world.run_on_all(lambda: _sources_in(folder, model)))
            else:
                world.run_on_all(load_state_dict)


def _sources_in(folder: str, model: Any) -> dict[str, Source]:
    found, _ = weight_mapping.convert(model, Repository(folder, {}, trust_remote_code=False).tensors())
    state = model.state_dict(keep_vars=True)
    by_tensor = {id(state[key]): source for key, source in found.items() if key in state}
    unsaved = {id(state[key]) for key in model._keys_to_ignore_on_save or () if key in state}
    sources = {}
    for name, weight in changeable_weights(model).items():
        source, shape = by_tensor.get(id(weight)), (shard_in(weight) or weight).shape
        if source and source.shape == tuple(shape):
            sources[name] = source
        elif source or (isinstance(weight, torch.nn.Parameter) and id(weight) not in unsaved):
            raise LoadError(
                f"The checkpoint in {folder} is of another model: {name} is "
                f"{list(source.shape) if source else 'absent'} there, and {list(shape)} in this one."
            )
    return sources


@torch.no_grad()
def _fill(model: Any, sources: dict[str, Source]) -> None:
    if is_deferred(model):
        lazy.fill_lazily(model, sources)
        return
    weights = named_weights(model)
    for name, source in sources.items():
        part = shard.selection if (shard := shard_in(weight := weights[name])) else {}
        weight.copy_(source.load(part, weight.device, weight.dtype))
