"""transformers' `rope_parameters` from a file's keys, and from the factors that it keeps as tensors."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from meshwright.hf.gguf.metadata import Metadata, unsupported
from meshwright.hf.gguf.tensors import Tensors

_TOLERANCE = 1e-5
_LLAMA3_CONTEXT = 8192


def rope_parameters(keys: Metadata, tensors: Tensors, dims: int, context: int, base: float) -> dict[str, Any]:
    """`dims` of each head are rotated. `base` is for a file that states none."""
    if not (base := keys.number("rope.freq_base", base)):
        raise keys.wrong("rope.freq_base", "a number above 0")
    kind = keys.text("rope.scaling.type")
    factor = keys.number("rope.scaling.factor", 0) or keys.number("rope.scale_linear", 0) or 1.0
    original = keys.size("rope.scaling.original_context_length", context)
    stretched = {"original_max_position_embeddings": original}
    if kind not in (None, "none", "linear", "yarn", "longrope"):
        raise keys.unsupported("rope.scaling.type")
    is_scaled = kind != "none" and factor != 1
    # A file that has both keys and tensors for this is refused, since some are then left over.
    if is_scaled and kind == "yarn":
        own = {"rope_type": "yarn", "factor": factor, **stretched, **_yarn(keys, factor)}
    elif is_scaled and kind != "longrope":
        own = {"rope_type": "linear", "factor": factor}
    elif kind == "longrope" or "rope_factors_long.weight" in tensors:
        own = {"rope_type": "longrope", "factor": context / original, **stretched}
        own["attention_factor"] = keys.number("rope.scaling.attn_factor", None)
        for each in ("long", "short"):
            own[f"{each}_factor"] = _factors(tensors, f"rope_factors_{each}.weight", dims).tolist()
    elif "rope_freqs.weight" in tensors:
        own = _llama3(tensors, dims, base, context)
    else:
        own = {"rope_type": "default"}
    return {name: each for name, each in own.items() if each is not None} | {"rope_theta": base}


def _yarn(keys: Metadata, factor: float) -> dict[str, Any]:
    usual = 1 + 0.1 * math.log(max(factor, 1))
    stated = keys.number("rope.scaling.yarn_attn_factor", usual)
    # The converter also puts here the `attn_factor` with which some configs cancel the usual one. Neither
    # transformers nor llama.cpp applies that.
    if math.isclose(stated * usual, 1, rel_tol=1e-4):
        stated = usual
    scale = stated * keys.number("rope.scaling.attn_factor", 1.0)
    return {
        "attention_factor": None if scale == usual else scale,
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", None),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", None),
    }


def _factors(tensors: Tensors, name: str, dims: int) -> Any:
    factors = tensors.take(name, dims // 2).read({}).double().numpy()
    if not (np.isfinite(factors) & (factors > 0)).all():
        raise tensors.mismatch(f"{name} holds factors that are not positive numbers")
    return factors


def _llama3(tensors: Tensors, dims: int, base: float, context: int) -> dict[str, Any]:
    """The file has only what each frequency is divided by, so this finds settings that give the same.

    The share of a frequency that is left unscaled rises along a straight line, from 0 to 1.
    """
    factors = _factors(tensors, "rope_freqs.weight", dims)
    factor = float(factors.max())
    if np.allclose(factors, factor, rtol=_TOLERANCE, atol=0):
        return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    if factor > 1:
        original = min(_LLAMA3_CONTEXT, max(context // 2, 1))
        turns = original * base ** -(np.arange(0, dims, 2) / dims) / (2 * math.pi)
        shares = (factor / factors - 1) / (factor - 1)
        lines = [(1.0, 4.0)]
        for (x, share), (next_x, next_share) in itertools.pairwise(zip(turns, shares, strict=True)):
            if share > next_share and x > next_x:
                width = (x - next_x) / (share - next_share)
                lines.append((x - share * width, x + (1 - share) * width))
        for low, high in lines:
            kept = np.clip((turns - low) / (high - low), 0, 1)
            if low > 0 and np.allclose(1 / ((1 - kept) / factor + kept), factors, rtol=_TOLERANCE, atol=0):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": float(low),
                    "high_freq_factor": float(high),
                    "original_max_position_embeddings": original,
                }
    raise unsupported(tensors.path, "rope_freqs.weight scales positions in another way than Llama 3")
