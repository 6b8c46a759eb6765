"""How many tokens a model's context holds."""

from typing import Any

from meshwright.errors import MeshwrightError


def context_length(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if not isinstance(limit, int) or limit < 1:
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor"):
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def check_length(config: Any, tokens: int) -> None:
    limit = context_length(config)
    if limit is not None and tokens > limit:
        raise MeshwrightError(
            f"The prompt has {tokens} tokens, and this model's context holds {limit}. Shorten it."
        )
