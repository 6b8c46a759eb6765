"""Writes text to standard output as its tokens arrive."""

from __future__ import annotations

from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import TextStreamer


def streamer_for(tokenizer: Any) -> TextStream | TextStreamer:
    """transformers' own streamer waits for the end of each word, but it works with any tokenizer."""
    backend, spaced = getattr(tokenizer, "backend_tokenizer", None), tokenizer.encode("a , b .")
    # Some tokenizers take back the space before punctuation, which the stream would have written already.
    if backend is not None and tokenizer.decode(spaced) == backend.decode(spaced, skip_special_tokens=False):
        return TextStream(backend)
    return TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


class TextStream:
    """A streamer for `generate` that writes each character as soon as all of its tokens have come."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._has_prompt = False
        self._ids: list[int] = []
        self._written = 0

    def put(self, ids: Any) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        new = ids.reshape(-1).tolist()
        self._ids += new
        try:
            self._write(self._stream.step(self._tokenizer, new) or "")
        except Exception:  # its bare error for a stray byte that has changed text which is already out
            self._write(self._unwritten())
            self._stream = DecodeStream(self._ids, skip_special_tokens=True)

    def end(self) -> None:
        """The stream still holds the bytes of an unfinished character."""
        self._write(self._unwritten() + "\n")

    def _unwritten(self) -> str:
        return str(self._tokenizer.decode(self._ids, skip_special_tokens=True))[self._written :]

    def _write(self, text: str) -> None:
        print(text, end="", flush=True)
        self._written += len(text)
