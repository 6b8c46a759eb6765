"""Between a client's text and the model's tokens."""

from __future__ import annotations

import functools
from typing import Any

from meshwright.serving.errors import RequestError
from meshwright.serving.grammar import Grammars

CHARACTERS_PER_TOKEN = 32
"""A text of more than this for each token of the context is refused without being tokenized."""


class Tokens:
    def __init__(self, tokenizer: Any, vocabulary: int, context: int, grammars: Grammars) -> None:
        self.tokenizer, self._vocabulary, self._context, self._grammars = (
            tokenizer,
            vocabulary,
            context,
            grammars,
        )
        self._anchor = tokenizer("a", add_special_tokens=False)["input_ids"]
        self.piece = functools.cache(self._piece)

    def of(self, text: str, param: str, adds_special: bool = True) -> list[int]:
        self.require_short(text, param)
        return list(self.tokenizer(text, add_special_tokens=adds_special, verbose=False)["input_ids"])

    def of_chat(self, text: str, adds_special: bool) -> list[int]:
        """A tokenizer's template writes all special tokens, and a processor's may leave out the first."""
        has_first = (first := self.tokenizer.bos_token) and text.startswith(first)
        if not (ids := self.of(text, "messages", adds_special and not has_first)):
            raise RequestError("The model's chat template makes no text of these messages.", "messages")
        return self.checked(ids, "messages")

    def require_short(self, text: str, param: str) -> None:
        if len(text) > CHARACTERS_PER_TOKEN * self._context:
            raise RequestError(
                f"The maximum context length is {self._context} tokens, and the prompt has {len(text):,} "
                "characters. Shorten it.",
                param,
                "context_length_exceeded",
            )

    def checked(self, ids: list[int], param: str) -> list[int]:
        if max(ids, default=0) >= self._vocabulary:
            raise RequestError(
                f"{param} has the token {max(ids)}, and the model only {self._vocabulary} tokens.", param
            )
        return ids

    def text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _piece(self, token: int) -> tuple[str, bytes]:
        """What it adds to a text, with any space before it. A part of a character is named by its bytes."""
        text = (
            self.text([*self._anchor, token])[len(self.text(self._anchor)) :]
            if token < len(self.tokenizer)
            else ""
        )
        is_partial = "\N{REPLACEMENT CHARACTER}" in text
        if is_partial and (data := self._grammars.bytes_of(token)):
            return "bytes:" + "".join(f"\\x{each:02x}" for each in data), data
        return text, text.encode()
