"""How each family of byte-level vocabularies cuts text into words, by its name in `tokenizer.ggml.pre`."""

from __future__ import annotations

from typing import NamedTuple

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"


def _words(number: str) -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{number}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased_words(ending: str, number: str) -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{number}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


class Split(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    keeps_words: bool = False
    """Whether a word that is a token is taken whole, whatever the merges would make of it."""
    adds_bos: bool = False
    """Unless the file says otherwise."""
    composes: bool = False
    """Whether text is first put in Unicode's form NFC."""


_FAMILIES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": Split((_GPT2,)),
    "olmo mpt": Split((_GPT2,), composes=True),
    "smollm starcoder refact command-r codeshell minerva-7b": Split((_DIGIT, _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 pixtral midm-2.0": Split(
        (_words(_THREE_DIGITS),), keeps_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe": Split((_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen": Split((_words(_DIGIT),), composes=True),
    "megrez stablelm2": Split((_words(_DIGIT),)),
    "tekken": Split((_cased_words("", _DIGIT),), keeps_words=True, adds_bos=True),
    "gpt-4o llama4": Split((_cased_words(f"{_ENDINGS}?", _THREE_DIGITS),)),
    "deepseek-coder": Split(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLITS = {name: split for names, split in _FAMILIES.items() for name in names.split()}
