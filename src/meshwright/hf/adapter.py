"""Where the weights of a model with a LoRA adapter come from, and how the adapter is saved."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright.capture.lora import adapted, is_placeholder
from meshwright.errors import LoadError
from meshwright.weights.names import named_weights
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import Source, from_rank_zero

_PREFIX = "base_model.model."
_WRAPPERS = (".base_layer", ".token_adapter", ".original_module", ".modules_to_save.default")


class Adapter:
    def __init__(self, base: Any, adapter: Any, trains: bool) -> None:
        self._wrapper = adapted(base, adapter, trains)
        self.model = self._wrapper.get_base_model()
        """transformers' own model, with the adapter's layers in it."""
        from peft import get_peft_model_state_dict

        every = self._wrapper.state_dict(keep_vars=True)
        own = get_peft_model_state_dict(self._wrapper, dict(every), save_embedding_layers=False)
        self._stored: dict[int, Source] = {}
        if isinstance(adapter, str | os.PathLike):
            self._stored = _read(Path(adapter).expanduser() / "adapter_model.safetensors", own, every)
        self._has_embeddings = bool(self._stored.keys() - set(map(id, own.values())))
        saved = {*map(id, own.values()), *self._stored}
        self.names = {name.removeprefix(_PREFIX) for name, each in every.items() if id(each) in saved}
        first = {id(each): name for name, each in named_weights(base).items()}
        self._base_names = {name: first[id(each)] for name, each in base.state_dict(keep_vars=True).items()}

    def sources(self, base: Mapping[str, Source]) -> dict[str, Source]:
        found = {}
        for name, tensor in named_weights(self.model).items():
            plain = name
            for wrapper in _WRAPPERS:
                plain = plain.replace(f"{wrapper}.", ".")
            if source := self._stored.get(id(tensor)) or base.get(self._base_names.get(plain, "")):
                found[name] = source
            elif isinstance(tensor, torch.nn.Parameter):
                if is_placeholder(tensor):
                    raise LoadError(
                        f"The adapter's {name} starts from the model's whole weights. Apply the adapter with "
                        "PEFT, save it, and give that folder."
                    )
                found[name] = from_rank_zero(tensor, tensor.detach)
        return found

    def write(self, folder: str, state: Mapping[str, torch.Tensor], **options: Any) -> None:
        prefixed = {_PREFIX + name: tensor for name, tensor in state.items()}
        self._wrapper.save_pretrained(
            folder, state_dict=prefixed, save_embedding_layers=self._has_embeddings, **options
        )


def _read(
    file: Path, own: Mapping[str, torch.Tensor], every: Mapping[str, torch.Tensor]
) -> dict[int, Source]:
    if not file.is_file():
        raise LoadError(f"There is no {file}. Save the adapter again with PEFT; a .bin file is not read.")
    stored, found = read_header(file), {}
    for key in {**own, **stored}:
        tensor = own.get(key, every.get(key))
        if tensor is None or key not in stored or stored[key].shape != tuple(tensor.shape):
            there = list(stored[key].shape) if key in stored else "absent"
            raise LoadError(
                f"The adapter in {file.parent} is for another model: {key} is {there} there, and "
                f"{'absent' if tensor is None else list(tensor.shape)} in this one."
            )
        found[id(tensor)] = stored[key]
    return dict(found)
