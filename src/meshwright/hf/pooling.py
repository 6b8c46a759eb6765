"""How an encoder's hidden states become one vector, as the files of sentence-transformers describe it."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.errors import LoadError
from meshwright.hf.repository import Repository

MODULES = "modules.json"


def _sums(states: Tensor, weights: Tensor) -> Tensor:
    return (states.where(weights > 0, 0) * weights).sum(1)


def _places(mask: Tensor) -> Tensor:
    return mask.cumsum(1) * mask


_MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "max": lambda states, mask: states.where(mask > 0, -torch.inf).amax(1),
    "mean": lambda states, mask: _sums(states, mask) / mask.sum(1),
    "mean_sqrt_len_tokens": lambda states, mask: _sums(states, mask) / mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _sums(states, _places(mask)) / _places(mask).sum(1),
    "lasttoken": lambda states, mask: _sums(states, (_places(mask) == mask.sum(1, keepdim=True)).float()),
}
"""In the order in which several are joined."""
_OLDER_NAMES = {"cls": "cls_token"} | {mode: f"{mode}_tokens" for mode in ("max", "mean", "weightedmean")}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": torch.tanh,
    "ReLU": F.relu,
    "GELU": F.gelu,
}


@dataclass
class Pooling:
    """Without those files: the mean over the tokens, scaled to length 1."""

    modes: list[str] = field(default_factory=lambda: ["mean"])
    layers: list[Callable[[Tensor], Tensor]] = field(default_factory=lambda: [F.normalize])
    max_tokens: int | None = None
    lowers_case: bool = False

    @classmethod
    def of(cls, repository: Repository, device: torch.device) -> Pooling:
        if not repository.optional_file(MODULES):
            return cls()
        with repository.explained(MODULES):
            settings = _read(repository, "sentence_bert_config.json") or {}
            pooling = cls([], [], settings.get("max_seq_length"), bool(settings.get("do_lower_case")))
            for module in _read(repository, MODULES):
                kind, folder = module["type"].rpartition(".")[2], module["path"]
                if kind == "Pooling":
                    pooling.modes = _modes_in(_read(repository, f"{folder}/config.json"))
                elif kind == "Dense":
                    pooling.layers.append(_dense(repository, folder, device))
                elif kind == "Normalize":
                    pooling.layers.append(F.normalize)
                elif kind != "Transformer":
                    raise LoadError(f"{repository.name} has a module {kind}, which is not supported.")
            if not pooling.modes or not _MODES.keys() >= set(pooling.modes):
                raise LoadError(f"{repository.name} names none of the poolings {', '.join(_MODES)}.")
        return pooling

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        """Rows are padded on the right."""
        states, mask = states.float(), mask[..., None].float()
        vectors = torch.cat([_MODES[mode](states, mask) for mode in self.modes], 1)
        for layer in self.layers:
            vectors = layer(vectors)
        return vectors


def _read(repository: Repository, name: str) -> Any:
    file = repository.optional_file(name)
    return file and json.loads(file.read_bytes())


def _modes_in(config: dict[str, Any]) -> list[str]:
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    return [mode for mode in _MODES if config.get(f"pooling_mode_{_OLDER_NAMES.get(mode, mode)}")]


def _dense(repository: Repository, folder: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    name = _read(repository, f"{folder}/config.json")["activation_function"].rpartition(".")[2]
    file = repository.optional_file(f"{folder}/model.safetensors")
    if file is None or name not in _ACTIVATIONS:
        raise LoadError(
            f"The layer {folder} of {repository.name} needs a model.safetensors, and one of the activations "
            f"{', '.join(_ACTIVATIONS)}."
        )
    weights = {key: each.float().to(device) for key, each in safetensors.torch.load_file(file).items()}
    return lambda x: _ACTIVATIONS[name](F.linear(x, weights["linear.weight"], weights.get("linear.bias")))
