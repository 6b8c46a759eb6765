"""The tokens of a file, and the parts that some of them play."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from gguf import TokenType

from meshwright.hf.gguf.metadata import Metadata

_NO_TOKEN = (-1, 2**32 - 1)
_ENDS = frozenset(
    (
        *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>"),
        *("<end_of_turn>", "<eos>", "<|end|>", "<|return|>", "<|call|>"),
    )
)
"""A file names one token that ends a text, where the model's generation config may have had several."""


class Vocabulary:
    def __init__(self, path: Path, metadata: dict[str, Any], size: int) -> None:
        """`size` is the number of tokens that the model has weights for."""
        self.keys, self.size = Metadata(path, metadata, "tokenizer.ggml."), size

    def id_of(self, role: str) -> int | None:
        value = self.keys.get(key := f"{role}_token_id")
        if value is not None and (
            type(value) is not int or not (0 <= value < self.size or value in _NO_TOKEN)
        ):
            raise self.keys.wrong(key, f"one of the model's {self.size} tokens")
        return None if value in _NO_TOKEN else value

    def tokens_and_types(self) -> tuple[list[str], list[int]]:
        tokens = self.keys.strings("tokens") or []
        return tokens, self.keys.numbers("token_type", len(tokens)) or [TokenType.NORMAL] * len(tokens)

    def stop_ids(self) -> list[int]:
        tokens, types = self.tokens_and_types()
        named = {
            token: index
            for index, token in enumerate(tokens[: self.size])
            if token in _ENDS and types[index] in (TokenType.CONTROL, TokenType.USER_DEFINED)
        }
        stated = [self.id_of(role) for role in ("eos", "eot", "eom")]
        listed = [each for each in self.keys.numbers("eos_token_ids") or () if each in range(self.size)]
        found = [each for each in (*stated, *listed, *named.values()) if each is not None]
        if "<|return|>" in named:  # in gpt-oss, <|end|> only ends the reasoning before the answer
            found = [each for each in found if each != named.get("<|end|>")]
        return list(dict.fromkeys(map(int, found)))
