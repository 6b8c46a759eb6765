"""Writes text to standard output as its tokens arrive."""

from __future__ import annotations

from typing import Any

from transformers import TextStreamer

from meshwright.hf.detokenizer import Detokenizer


def streamer_for(tokenizer: Any) -> TextStream | TextStreamer:
    """transformers' own streamer waits for the end of each word, but it works with any tokenizer."""
    backend, spaced = getattr(tokenizer, "backend_tokenizer", None), tokenizer.encode("a , b .")
    # Some tokenizers take back the space before punctuation, which the stream would have written already.
    if backend is not None and tokenizer.decode(spaced) == backend.decode(spaced, skip_special_tokens=False):
        return TextStream(tokenizer)
    return TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


class TextStream:
    """A streamer for `generate` that writes each character as soon as all of its tokens have come."""

    def __init__(self, tokenizer: Any) -> None:
        self._detokenizer = Detokenizer(tokenizer)
        self._has_prompt = False

    def put(self, ids: Any) -> None:
        if self._has_prompt:
            print("".join(map(self._detokenizer.step, ids.reshape(-1).tolist())), end="", flush=True)
        self._has_prompt = True

    def end(self) -> None:
        print(self._detokenizer.finish(), flush=True)
