"""The settings of transformers' config for each architecture, from a file's keys.

A size that the file does not state is taken from its tensors. A key that nothing here reads may change
the model's results, so it is refused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from meshwright.hf.gguf.metadata import Metadata
from meshwright.hf.gguf.rope import rope_parameters
from meshwright.hf.gguf.tensors import Tensors

Settings = dict[str, Any]

_WITHOUT_EFFECT = (
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "feed_forward_length"),
    *("rope.scaling.finetuned", "rope.scale_linear", "tensor_data_layout"),
)
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "pooling_type", "attention.sliding_window"), (0,)),
    **dict.fromkeys(("attention.max_alibi_bias", "attention.clamp_kqv", "attention.scale"), (0,)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_weights_scale"), (0, 1)),
    **dict.fromkeys(("attention.causal", "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor"), (1,)),
    "expert_gating_func": (1,),  # softmax
}


def settings_of(architecture: str, keys: Metadata, tensors: Tensors) -> Settings:
    vocabulary = tensors.rows("token_embd.weight")
    if (stated := keys.size("vocab_size", vocabulary)) != vocabulary:
        raise tensors.mismatch(f"token_embd.weight has {vocabulary} rows, and vocab_size is {stated}")
    tensors.rows(
        f"blk.{keys.size('block_count') - 1}.attn_norm.weight"
    )  # before lists of that length are made
    settings = ARCHITECTURES[architecture](keys, tensors)
    for key in keys.unread():
        value = keys.values[key]
        if key not in _WITHOUT_EFFECT and not (
            isinstance(value, int | float) and value in _NEUTRAL.get(key, ())
        ):
            raise keys.unsupported(key)
    return settings | {"vocab_size": vocabulary, "tie_word_embeddings": "output.weight" not in tensors}


def _decoder(
    keys: Metadata, tensors: Tensors, base: float = 1e4, epsilon: float = 1e-6, rotates_part: bool = False
) -> Settings:
    """The defaults are those of transformers' configs."""
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    has_own_query = "blk.0.attn_q.weight" in tensors
    head = keys.size(
        "attention.key_length", (tensors.rows("blk.0.attn_q.weight") if has_own_query else width) // heads
    )
    stored_heads = tensors.rows("blk.0.attn_k.weight") // head if has_own_query else heads
    kv_heads = keys.size("attention.head_count_kv", stored_heads)
    if heads % kv_heads:
        raise keys.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
    if keys.size("attention.value_length", head) != head:
        raise keys.unsupported("attention.value_length")
    rotated = keys.size("rope.dimension_count", head)
    if rotated % 2 or rotated > head or (rotated < head and not rotates_part):
        raise keys.wrong("rope.dimension_count", f"the even size of a head, which is {head}")
    context = keys.size("context_length", 2048)
    rope = rope_parameters(keys, tensors, rotated, context, base)
    if rotated < head:  # transformers rounds the product down
        rope["partial_rotary_factor"] = (rotated + 0.5 * (int(rotated / head * head) < rotated)) / head
    return {
        "hidden_size": width,
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", epsilon),
        "rope_parameters": rope,
    }


def _inner(keys: Metadata, tensors: Tensors, key: str = "feed_forward_length", name: str = "ffn_up") -> int:
    return keys.optional_size(key) or tensors.rows(f"blk.0.{name}.weight")


def _dense(keys: Metadata, tensors: Tensors, base: float = 1e4) -> Settings:
    return _decoder(keys, tensors, base) | {"intermediate_size": _inner(keys, tensors)}


def _experts(keys: Metadata, count_name: str) -> Settings:
    count, used = keys.size("expert_count"), keys.size("expert_used_count")
    if used > count:
        raise keys.wrong("expert_used_count", f"at most the {count} experts")
    return {count_name: count, "num_experts_per_tok": used}


def _expert_size(keys: Metadata, tensors: Tensors) -> int:
    name = "ffn_up.0" if "blk.0.ffn_up.0.weight" in tensors else "ffn_up_exps"
    return _inner(keys, tensors, "expert_feed_forward_length", name)


def _windows(keys: Metadata, period: int, usual: int | None) -> Settings:
    """The last layer of each period sees the whole context."""
    layers, key = keys.size("block_count"), "attention.sliding_window_pattern"
    window = keys.optional_size("attention.sliding_window") or usual
    if isinstance(keys.get(key), np.ndarray):
        slides = keys.numbers(key, layers) or []
    else:
        slides = [(index + 1) % keys.size(key, period) for index in range(layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"layer_types": kinds} | ({"sliding_window": window} if window else {})


def _attention_bias(tensors: Tensors) -> Settings:
    return {"attention_bias": any(f"blk.0.attn_{each}.bias" in tensors for each in ("q", "qkv", "output"))}


def _one_base(keys: Metadata, settings: Settings) -> Settings:
    base = settings["rope_parameters"]["rope_theta"]
    if keys.number("rope.freq_base_swa", base) != base:
        raise keys.unsupported("rope.freq_base_swa")
    return settings


def _llama(keys: Metadata, tensors: Tensors) -> Settings:
    window = {"sliding_window": keys.optional_size("attention.sliding_window")}
    if keys.optional_size("expert_count"):
        size = keys.optional_size("feed_forward_length") or _expert_size(keys, tensors)
        own = {"model_type": "mixtral", "intermediate_size": size, **window}
        return _decoder(keys, tensors) | _experts(keys, "num_local_experts") | own
    if window["sliding_window"]:
        return _dense(keys, tensors) | {"model_type": "mistral", **window}
    biases = _attention_bias(tensors) | {"mlp_bias": "blk.0.ffn_up.bias" in tensors}
    return _dense(keys, tensors) | {"model_type": "llama", **biases}


def _qwen2(keys: Metadata, tensors: Tensors) -> Settings:
    return _dense(keys, tensors) | {"model_type": "qwen2"}


def _qwen3(keys: Metadata, tensors: Tensors) -> Settings:
    return _dense(keys, tensors) | _attention_bias(tensors) | {"model_type": "qwen3"}


def _qwen_experts(keys: Metadata, tensors: Tensors, normalizes: bool) -> Settings:
    size = _expert_size(keys, tensors)
    return {
        **_decoder(keys, tensors),
        **_experts(keys, "num_experts"),
        "intermediate_size": keys.size("feed_forward_length", size),
        "moe_intermediate_size": size,
        "norm_topk_prob": keys.flag("expert_weights_norm", normalizes),
    }


def _qwen2_moe(keys: Metadata, tensors: Tensors) -> Settings:
    shared = _inner(keys, tensors, "expert_shared_feed_forward_length", "ffn_up_shexp")
    return _qwen_experts(keys, tensors, normalizes=False) | {
        "model_type": "qwen2_moe",
        "shared_expert_intermediate_size": shared,
        "qkv_bias": _attention_bias(tensors)["attention_bias"],
    }


def _qwen3_moe(keys: Metadata, tensors: Tensors) -> Settings:
    return (
        _qwen_experts(keys, tensors, normalizes=True) | _attention_bias(tensors) | {"model_type": "qwen3_moe"}
    )


def _query_scale(settings: Settings, layers_of_largest: int) -> Settings:
    """No key holds this. Only the 27B models differ, and llama.cpp too knows them by their depth."""
    is_largest = settings["num_hidden_layers"] == layers_of_largest
    scalar = (
        settings["hidden_size"] // settings["num_attention_heads"] if is_largest else settings["head_dim"]
    )
    return settings | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Metadata, tensors: Tensors) -> Settings:
    return {
        **_query_scale(_one_base(keys, _dense(keys, tensors)), 46),
        **_windows(keys, 2, 4096),
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0) or None,
    }


def _gemma3(keys: Metadata, tensors: Tensors) -> Settings:
    settings = _query_scale(_dense(keys, tensors, base=1e6), 62)
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 0) or 1e4}
    return {
        **settings,
        **_windows(keys, 6, None),
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: Metadata, tensors: Tensors) -> Settings:
    settings = _decoder(keys, tensors, epsilon=1e-5, rotates_part=True)
    original = keys.size("rope.scaling.original_context_length", settings["max_position_embeddings"])
    return settings | {
        "model_type": "phi3",
        "intermediate_size": keys.optional_size("feed_forward_length")
        or tensors.rows("blk.0.ffn_up.weight") // 2,
        "original_max_position_embeddings": original,
        "sliding_window": keys.optional_size("attention.sliding_window"),
    }


def _gpt_oss(keys: Metadata, tensors: Tensors) -> Settings:
    settings = _one_base(keys, _decoder(keys, tensors, base=1.5e5, epsilon=1e-5))
    if settings["rope_parameters"]["rope_type"] == "yarn":
        settings["rope_parameters"]["truncate"] = False  # no key holds this, and the published models say so
    own = {"model_type": "gpt_oss", "intermediate_size": _expert_size(keys, tensors), "attention_bias": True}
    return settings | _experts(keys, "num_local_experts") | _windows(keys, 2, 128) | own


def _gpt2(keys: Metadata, tensors: Tensors) -> Settings:
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    if width % heads:
        raise keys.wrong("attention.head_count", f"a divisor of the width, {width}")
    if keys.size("attention.head_count_kv", heads) != heads:
        raise keys.unsupported("attention.head_count_kv")
    return {
        "model_type": "gpt2",
        "n_embd": width,
        "n_head": heads,
        "n_layer": keys.size("block_count"),
        "n_inner": _inner(keys, tensors),
        "n_positions": keys.size("context_length", tensors.rows("position_embd.weight")),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon", 1e-5),
    }


ARCHITECTURES: dict[str, Callable[[Metadata, Tensors], Settings]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
}
