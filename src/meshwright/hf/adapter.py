"""Where the weights of a model with a LoRA adapter come from."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from meshwright.capture.lora import adapted, is_placeholder, lora_config
from meshwright.errors import LoadError
from meshwright.weights.names import named_weights
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import Computed, Source, from_rank_zero

_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WRAPPERS = (".base_layer", ".token_adapter", ".original_module", ".modules_to_save.default")


class Adapter:
    def __init__(self, base: Any, adapter: Any, trains: bool) -> None:
        config, self._tokens = lora_config(adapter), _tokens_of(base)
        file = Path(adapter).expanduser() / _FILE if isinstance(adapter, str | os.PathLike) else None
        stored = _header(file) if file else {}
        _add_tokens(base, stored)
        self._wrapper = adapted(base, config, trains)
        self.model = self._wrapper.get_base_model()
        """transformers' own model, with the adapter's layers in it."""
        from peft import get_peft_model_state_dict

        every = self._wrapper.state_dict(keep_vars=True)
        own = get_peft_model_state_dict(self._wrapper, dict(every), save_embedding_layers=False)
        self.own = set(map(id, own.values()))
        """The ids of the adapter's weights."""
        self._stored = _matched(file, stored, own, every) if file else {}
        self._has_embeddings = bool(self._stored.keys() - self.own)
        first = {id(each): name for name, each in named_weights(base).items()}
        self._base_names = {name: first[id(each)] for name, each in base.state_dict(keep_vars=True).items()}

    def sources(self, base: Mapping[str, Source]) -> dict[str, Source]:
        found = {}
        for name, tensor in named_weights(self.model).items():
            if source := self._stored.get(id(tensor)) or base.get(self._base_names.get(_plain(name), "")):
                found[name] = source if source.shape == tensor.shape else _resized(name, source, tensor)
            elif isinstance(tensor, torch.nn.Parameter):
                if is_placeholder(tensor):
                    raise LoadError(
                        f"The adapter's {name} starts from the model's whole weights. Apply the adapter with "
                        "PEFT, save it, and give that folder."
                    )
                found[name] = from_rank_zero(tensor, tensor.detach)
        return found

    def wrapper_around(self, model: Any) -> Any:
        """The `PeftModel` for `self.model`, or for a copy of that."""
        return self._wrapper if model is self.model else copy.deepcopy(self._wrapper, {id(self.model): model})

    def has_own_embeddings(self, model: Any) -> bool:
        """Whether they may differ from the base model's, so that they must be saved with the adapter."""
        return self._has_embeddings or _tokens_of(model) != self._tokens


def _plain(name: str) -> str:
    """The name that a weight has without the adapter's layers."""
    for wrapper in _WRAPPERS:
        name = name.replace(f"{wrapper}.", ".")
    return name.removeprefix(_PREFIX)


def _tokens_of(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "vocab_size", None)


def _add_tokens(base: Any, stored: Mapping[str, Source]) -> None:
    """An adapter that was trained with another vocabulary holds the embeddings for it."""
    if not stored or (tokens := _tokens_of(base)) is None:
        return
    tables = [base.get_input_embeddings(), base.get_output_embeddings()]
    names = {f"{path}.weight" for path, part in base.named_modules(remove_duplicate=False) if part in tables}
    sizes = {source.shape[0] for key, source in stored.items() if _plain(key) in names and source.shape}
    if len(sizes) == 1 and tokens not in sizes:
        base.resize_token_embeddings(sizes.pop(), mean_resizing=False)


def _resized(name: str, source: Source, like: torch.Tensor) -> Source:
    """Only the table that PEFT keeps for `disable_adapter` can do without the added tokens' rows."""
    if ".original_module." not in name:
        raise LoadError(
            f"The adapter is for {len(like)} tokens, but holds no {_plain(name)} for them. Save it again "
            "with save_embedding_layers=True."
        )
    blank = torch.zeros(max(len(like) - source.shape[0], 0), *like.shape[1:], dtype=source.dtype)
    return Computed(tuple(like.shape), source.dtype, lambda: torch.cat([source.read({})[: len(like)], blank]))


def _header(file: Path) -> Mapping[str, Source]:
    if not file.is_file():
        raise LoadError(f"There is no {file}. Save the adapter again with PEFT; a .bin file is not read.")
    return read_header(file)


def _matched(
    file: Path,
    stored: Mapping[str, Source],
    own: Mapping[str, torch.Tensor],
    every: Mapping[str, torch.Tensor],
) -> dict[int, Source]:
    """PEFT leaves the adapter's name out of the keys, and may store a tensor under several."""
    found, known = {}, {name.replace(".default", ""): each for name, each in every.items()} | {**every, **own}
    for key in {**own, **stored}:
        tensor = known.get(key)
        if tensor is None or key not in stored or stored[key].shape != tuple(tensor.shape):
            there = list(stored[key].shape) if key in stored else "absent"
            raise LoadError(
                f"The adapter in {file.parent} is for another model: {key} is {there} there, and "
                f"{'absent' if tensor is None else list(tensor.shape)} in this one."
            )
        found[id(tensor)] = stored[key]
    return found
