"""PEFT's methods, for a split model with an adapter."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from meshwright.distributed.init import current_job
from meshwright.distributed.world import WAIT_SECONDS, World
from meshwright.hf.adapter import Adapter
from meshwright.runtime.module import SplitModule, engine_of, gives_shards, giving_shards, mix_in
from meshwright.runtime.parameter_count import ParameterCount
from meshwright.runtime.save_pretrained import SavesPretrained
from meshwright.runtime.whole_edits import split_alike
from meshwright.training.whole_state import whole_weights
from meshwright.weights.export import write_folder
from meshwright.weights.names import named_weights


def is_peft_model(model: object) -> bool:
    return "peft" in sys.modules and isinstance(model, sys.modules["peft"].PeftModel)


class SplitPeftModel:
    """Mixed into a `PeftModel` around a model that is split, or is about to be."""

    get_base_model: Callable[[], Any]
    active_adapters: list[str]

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        timeout: float = WAIT_SECONDS,
        **options: Any,
    ) -> None:
        """Every rank calls this. Rank 0 gathers the adapter, and writes it."""
        write, base = super().save_pretrained, self.get_base_model()  # type: ignore[misc]
        world = engine_of(base).world if isinstance(base, SplitModule) else current_job()
        if gives_shards() or options.get("state_dict") is not None:
            if world.rank == 0:  # the caller has gathered the weights
                write(save_directory, *args, **options)
            return
        with world.lock:
            world.require_all_ranks("save_pretrained", timeout)
            options["state_dict"] = whole_state_to_save(world, self)
            with giving_shards():
                write_folder(world, save_directory, lambda folder: write(folder, *args, **options))

    def add_adapter(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        """It is split as the active one is, so that one can be copied into the other, as DPO does."""
        base, new, old = self.get_base_model(), f".{adapter_name}.", f".{self.active_adapters[0]}."
        super().add_adapter(adapter_name, *args, **kwargs)  # type: ignore[misc]
        split_alike(base, {name: name.replace(new, old) for name in named_weights(base) if new in name})

    def get_nb_trainable_parameters(self: Any) -> tuple[int, int]:
        count = ParameterCount(self)
        return count(only_trainable=True), count()


def whole_state_to_save(world: World, model: Any) -> dict[str, Any]:
    """On rank 0, the state dict without the frozen matrices that an adapter's files never hold."""
    with giving_shards():
        state = model.state_dict(keep_vars=True)
    weights = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
    if is_peft_model(model):
        tables = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
        embeddings = {id(each) for table in filter(None, tables) for each in table.parameters()}
        state = weights = {
            name: each
            for name, each in weights.items()
            if each.ndim < 2 or id(each) in embeddings or model.peft_config.keys() & name.split(".")
        }
    return {**state, **whole_weights(world, weights, "save_pretrained", keeps=world.rank == 0)}


class _OfPeftModel:
    """A method that the model has for as long as it has an adapter."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: FineTuning | None, owner: type) -> Any:
        return self if model is None else getattr(peft_model_of(model), self._name)


class FineTuning(SavesPretrained):
    _meshwright_adapter: Adapter | None = None

    disable_adapter = _OfPeftModel()
    merge_adapter = _OfPeftModel()
    unmerge_adapter = _OfPeftModel()
    merge_and_unload = _OfPeftModel()
    unload = _OfPeftModel()
    get_nb_trainable_parameters = _OfPeftModel()
    print_trainable_parameters = _OfPeftModel()

    def save_pretrained(self, *args: Any, **options: Any) -> None:
        """A folder that plain transformers loads; with an adapter, the adapter alone, for plain PEFT."""
        if (wrapper := peft_model_of(self)) is None:
            super().save_pretrained(*args, **options)
        else:
            assert self._meshwright_adapter
            options.setdefault("save_embedding_layers", self._meshwright_adapter.has_own_embeddings(self))
            wrapper.save_pretrained(*args, **options)


def for_trainer(model: Any) -> Any:
    """Trainers know an adapter by its `PeftModel`."""
    if is_peft_model(model):
        mix_in(model, SplitPeftModel)
    return peft_model_of(model) or model


def peft_model_of(model: Any) -> Any:
    """The `PeftModel` around what `from_pretrained` loaded with an adapter. None once that is unloaded."""
    adapter = getattr(type(model), "_meshwright_adapter", None)
    if adapter is None or "peft_config" not in vars(model):
        return None
    wrapper = adapter.wrapper_around(model)
    mix_in(wrapper, SplitPeftModel)
    return wrapper
