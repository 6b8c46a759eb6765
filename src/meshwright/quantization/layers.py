"""Which of a model's weights are the matrices that can be quantized, and which of them are."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

import torch
from torch import nn

from meshwright.capture.object_kinds import INTERNAL

QUANTIZATION = f"{INTERNAL}_quantization"
"""The attribute of a parameter that is held quantized, or will be once it is loaded."""


class Quantization(Protocol):
    @property
    def bits_per_weight(self) -> float: ...


class Layer(NamedTuple):
    path: str
    """Of its module."""
    kind: Literal["linear", "experts", "head", "embedding"]
    rows: int
    """Its outputs."""
    columns: int
    is_transposed: bool
    """The weight's last two dims are its inputs and its outputs, in that order."""

    @property
    def is_in_blocks(self) -> bool:
        """Whether it is in one of a model's numbered blocks."""
        return any(part.isdigit() for part in self.path.split("."))


def quantization_of(weight: torch.Tensor) -> Quantization | None:
    found: Quantization | None = vars(weight).get(QUANTIZATION)
    return found


def layers_of(module: nn.Module) -> dict[str, Layer]:
    """By the name of the weight. Routers, adapters and all tables but the largest are left out."""
    names = {id(each): name for name, each in module.named_parameters()}
    tables = (each.num_embeddings for each in module.modules() if isinstance(each, nn.Embedding))
    tokens, layers = max(tables, default=0), dict[str, Layer]()

    def visit(path: str, part: nn.Module, experts: set[object]) -> None:
        for own, weight in part.named_parameters(recurse=False):
            layer = _layer(path, part, own, weight, tokens)
            if layer and not (layer.kind == "linear" and layer.rows in experts):
                layers.setdefault(names[id(weight)], layer)
        counts = {getattr(child, "num_experts", None) for child in part.children()}
        for name, child in part.named_children():
            if name not in getattr(part, "adapter_layer_names", ()):
                is_router = "router" in name or name == "gate"
                visit(f"{path}.{name}".removeprefix("."), child, counts if is_router else set())

    visit("", module, set())
    return layers


def is_conv1d(part: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is transposed."""
    return type(part).__name__ == "Conv1D" and hasattr(part, "nf")


def _layer(path: str, part: nn.Module, name: str, weight: torch.Tensor, tokens: int) -> Layer | None:
    if not weight.is_floating_point() or weight.ndim < 2 or not weight.numel():
        return None
    first, second = weight.shape[-2:]
    if weight.ndim == 3 and getattr(part, "num_experts", None) == len(weight):
        is_transposed = bool(getattr(part, "is_transposed", True))
        return Layer(path, "experts", *((second, first) if is_transposed else (first, second)), is_transposed)
    if name != "weight" or weight.ndim != 2:
        return None
    if isinstance(part, nn.Embedding) and first == tokens and part.max_norm is None:
        return Layer(path, "embedding", first, second, is_transposed=False)
    if isinstance(part, nn.Linear):
        layer = Layer(path, "linear", first, second, is_transposed=False)
        return layer._replace(kind="head") if first == tokens and not layer.is_in_blocks else layer
    return Layer(path, "linear", second, first, is_transposed=True) if is_conv1d(part) else None
