"""Turns tokens into text as they arrive."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 5


class Detokenizer:
    """Gives each character as soon as all of its tokens have come."""

    def __init__(
        self, tokenizer: Any, prompt: Sequence[int] = (), hidden: Container[int] | None = None
    ) -> None:
        """Some tokenizers drop the space before the first word, unless the text continues a `prompt`.

        The `hidden` tokens give no text. By default those are the special ones.
        """
        self._tokenizer, self._hidden, self._skips_special = tokenizer, hidden or (), hidden is None
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        self._ids = list(prompt[-_CONTEXT_TOKENS:])
        if self._decoded().endswith(_UNFINISHED):
            self._ids = []
        self._given = len(self._decoded())
        self._stream = DecodeStream(self._ids, skip_special_tokens=self._skips_special)

    def step(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._ids.append(token)
        if self._backend is None:
            return self._counted(self._decoded().rstrip(_UNFINISHED)[self._given :])
        try:
            return self._counted(self._stream.step(self._backend, token) or "")
        except Exception:  # its bare error for a stray byte that has changed text which is already out
            self._stream = DecodeStream(self._ids, skip_special_tokens=self._skips_special)
            return self.finish()

    def finish(self) -> str:
        """The bytes of an unfinished character may be left."""
        return self._counted(self._decoded()[self._given :])

    def _decoded(self) -> str:
        if self._backend is not None:
            return str(self._backend.decode(self._ids, skip_special_tokens=self._skips_special))
        size = len(self._tokenizer)
        known = [each for each in self._ids if each < size]
        options = {"skip_special_tokens": self._skips_special, "clean_up_tokenization_spaces": False}
        return str(self._tokenizer.decode(known, **options))

    def _counted(self, text: str) -> str:
        self._given += len(text)
        return text
