"""Each weight of transformers' model, from the tensors that llama.cpp's converter made of it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch

from meshwright.hf.gguf.tensors import Tensors
from meshwright.hf.gguf.views import transposed, with_rows
from meshwright.weights.sources import Computed, Source

Named = Iterator[tuple[str, Source]]

_NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
_GEMMA_NORMS = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_OSS_NORMS = _NORMS | {"post_attention_layernorm": "post_attention_norm"}


def weights_of(settings: Mapping[str, Any], tensors: Tensors) -> dict[str, Source]:
    is_gpt2 = settings["model_type"] == "gpt2"
    found = dict(_gpt2(settings, tensors) if is_gpt2 else _Decoder(settings, tensors).weights())
    if "output.weight" in tensors:
        width = settings["n_embd" if is_gpt2 else "hidden_size"]
        found["lm_head.weight"] = tensors.take("output.weight", settings["vocab_size"], width)
    tensors.require_all_taken(settings["n_layer" if is_gpt2 else "num_hidden_layers"])
    return found


def _gpt2(settings: Mapping[str, Any], tensors: Tensors) -> Named:
    width, inner = settings["n_embd"], settings["n_inner"]
    yield "transformer.wte.weight", tensors.take("token_embd.weight", settings["vocab_size"], width)
    yield "transformer.wpe.weight", tensors.take("position_embd.weight", settings["n_positions"], width)
    parts = {
        "ln_1": ("attn_norm", width),
        "attn.c_attn": ("attn_qkv", 3 * width, width),
        "attn.c_proj": ("attn_output", width, width),
        "ln_2": ("ffn_norm", width),
        "mlp.c_fc": ("ffn_up", inner, width),
        "mlp.c_proj": ("ffn_down", width, inner),
    }
    modules = {"ln_f": ("output_norm", [width])}
    for index in range(settings["n_layer"]):
        modules |= {
            f"h.{index}.{own}": (f"blk.{index}.{name}", shape) for own, (name, *shape) in parts.items()
        }
    for own, (name, shape) in modules.items():
        weight = tensors.take(f"{name}.weight", *shape)
        yield f"transformer.{own}.weight", transposed(weight) if len(shape) == 2 else weight
        yield f"transformer.{own}.bias", tensors.take(f"{name}.bias", shape[0])


class _Decoder:
    def __init__(self, settings: Mapping[str, Any], tensors: Tensors) -> None:
        self.settings, self.tensors, self.block = settings, tensors, ""
        self.kind, self.width, self.head = (
            settings["model_type"],
            settings["hidden_size"],
            settings["head_dim"],
        )
        self.is_gemma = self.kind.startswith("gemma")
        self.experts = settings.get("num_experts") or settings.get("num_local_experts") or 0

    def weights(self) -> Named:
        yield (
            "model.embed_tokens.weight",
            self.take("token_embd.weight", self.settings["vocab_size"], self.width),
        )
        yield "model.norm.weight", self.norm("output_norm", self.width)
        norms = _GEMMA_NORMS if self.is_gemma else _OSS_NORMS if self.kind == "gpt_oss" else _NORMS
        for index in range(self.settings["num_hidden_layers"]):
            self.block, layer = f"blk.{index}.", f"model.layers.{index}"
            yield from ((f"{layer}.{own}.weight", self.norm(name, self.width)) for own, name in norms.items())
            yield from ((f"{layer}.self_attn.{own}", source) for own, source in self.attention())
            yield from ((f"{layer}.mlp.{own}", source) for own, source in self.feed_forward())

    def has(self, name: str) -> bool:
        return self.block + name in self.tensors

    def take(self, name: str, *shape: int) -> Source:
        return self.tensors.take(self.block + name, *shape)

    def norm(self, name: str, size: int) -> Source:
        stored = self.take(f"{name}.weight", size)
        return Computed(stored.shape, torch.float32, partial(_less_one, stored)) if self.is_gemma else stored

    def attention(self) -> Named:
        queries = self.settings["num_attention_heads"] * self.head
        keys = self.settings["num_key_value_heads"] * self.head
        has_all_biases = self.settings.get("attention_bias")
        yield from self.projections("weight", [queries, keys, keys], self.width)
        if has_all_biases or self.settings.get("qkv_bias") or self.kind == "qwen2":
            yield from self.projections("bias", [queries, keys, keys])
        yield "o_proj.weight", self.take("attn_output.weight", self.width, queries)
        if has_all_biases and (self.kind != "llama" or "blk.0.attn_output.bias" in self.tensors):
            yield "o_proj.bias", self.take("attn_output.bias", self.width)
        elif has_all_biases:  # Llama's config has one switch for the four
            yield "o_proj.bias", Computed((self.width,), torch.float32, partial(_zeros, self.width))
        if self.kind in ("qwen3", "qwen3_moe", "gemma3_text"):
            yield from ((f"{each}_norm.weight", self.norm(f"attn_{each}_norm", self.head)) for each in "qk")
        if self.kind == "gpt_oss":
            yield "sinks", self.take("attn_sinks.weight", self.settings["num_attention_heads"])

    def projections(self, suffix: str, sizes: list[int], *columns: int) -> Named:
        if self.has(f"attn_qkv.{suffix}"):
            fused = self.take(f"attn_qkv.{suffix}", sum(sizes), *columns)
            if self.kind == "phi3":
                yield f"qkv_proj.{suffix}", fused
                return
            parts = [with_rows(fused, rows) for rows in _count(sum(sizes)).split(sizes)]
        else:
            parts = [self.take(f"attn_{x}.{suffix}", n, *columns) for x, n in zip("qkv", sizes, strict=True)]
        if self.kind == "phi3":
            yield f"qkv_proj.{suffix}", _joined(parts, 0)
            return
        for each, part in zip("qkv", parts, strict=True):
            if each != "v" and self.kind in ("llama", "mistral", "mixtral"):
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                part = with_rows(part, _count(part.shape[0]).view(-1, self.head // 2, 2).mT.flatten())
            yield f"{each}_proj.{suffix}", part

    def feed_forward(self) -> Named:
        inner = self.settings["intermediate_size"]
        if self.kind == "phi3":
            yield "gate_up_proj.weight", self.take("ffn_up.weight", 2 * inner, self.width)
            yield "down_proj.weight", self.take("ffn_down.weight", self.width, inner)
        elif self.kind == "gpt_oss":
            yield from self.alternating_experts(inner)
        elif self.experts:
            inner = self.settings.get("moe_intermediate_size", inner)
            yield "gate.weight", self.take("ffn_gate_inp.weight", self.experts, self.width)
            yield "experts.gate_up_proj", self.gate_and_up(inner)
            yield "experts.down_proj", self.stack("down", self.width, inner)
        else:
            yield from self.gated("", inner)
        if shared := self.settings.get("shared_expert_intermediate_size"):
            yield from ((f"shared_expert.{own}", source) for own, source in self.gated("_shexp", shared))
            yield "shared_expert_gate.weight", self.take("ffn_gate_inp_shexp.weight", 1, self.width)

    def gated(self, ending: str, inner: int) -> Named:
        for each in ("gate", "up", "down"):
            shape = (self.width, inner) if each == "down" else (inner, self.width)
            yield f"{each}_proj.weight", self.take(f"ffn_{each}{ending}.weight", *shape)
            if self.settings.get("mlp_bias"):
                yield f"{each}_proj.bias", self.take(f"ffn_{each}.bias", shape[0])

    def stack(self, name: str, *shape: int) -> Source:
        if self.has(f"ffn_{name}.0.weight"):  # as early files of Mixtral have them
            parts: Any = [self.take(f"ffn_{name}.{each}.weight", *shape) for each in range(self.experts)]
            return cast(Source, torch.stack(parts))
        return self.take(f"ffn_{name}_exps.weight", self.experts, *shape)

    def gate_and_up(self, inner: int) -> Source:
        return _joined([self.stack(each, inner, self.width) for each in ("gate", "up")], 1)

    def alternating_experts(self, inner: int) -> Named:
        yield "router.weight", self.take("ffn_gate_inp.weight", self.experts, self.width)
        yield "router.bias", self.take("ffn_gate_inp.bias", self.experts)
        weights = self.gate_and_up(inner)
        biases = _joined([self.take(f"ffn_{x}_exps.bias", self.experts, inner) for x in ("gate", "up")], 1)
        order = _count(2 * inner).view(2, inner).mT.flatten()
        yield "experts.gate_up_proj", transposed(with_rows(weights, order))
        yield "experts.gate_up_proj_bias", transposed(with_rows(transposed(biases), order))
        yield "experts.down_proj", transposed(self.stack("down", self.width, inner))
        yield "experts.down_proj_bias", self.take("ffn_down_exps.bias", self.experts, self.width)


def _joined(parts: Sequence[Source], dim: int) -> Source:
    return cast(Source, torch.cat(cast(Any, parts), dim))


def _count(size: int) -> torch.Tensor:
    return torch.arange(size, device="cpu")


def _zeros(size: int) -> torch.Tensor:
    return torch.zeros(size, dtype=torch.float32, device="cpu")


def _less_one(stored: Source) -> torch.Tensor:
    """Gemma's norms add 1 to their weight, and the converter has done so already."""
    return stored.read({}).float() - 1
