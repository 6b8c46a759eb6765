"""A tokenizer from a file's vocabulary.

transformers' own conversion goes through a slow reader in its earlier versions, and cuts text as GPT-2
does for every family of vocabularies that it does not know.
"""

from __future__ import annotations

import warnings
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from meshwright.errors import LoadError
from meshwright.hf.gguf.metadata import Metadata
from meshwright.hf.gguf.splits import SPLITS, Split
from meshwright.hf.gguf.vocabulary import Vocabulary
from meshwright.weights.gguf_file import damaged

_SPACE = "\u2581"
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_LLAMA3_TOKENS = 128256


def tokenizer_of(vocabulary: Vocabulary, templates: Metadata, architecture: str, context: int) -> Any:
    keys = vocabulary.keys
    tokens, types = vocabulary.tokens_and_types()
    kind = keys.text("model")
    if not tokens or kind in (None, "none", "no_vocab"):
        raise LoadError(
            f"{keys.path} holds no tokenizer. Load it with meshwright.from_pretrained, and pass token ids."
        )
    ids = {role: index for role in _ROLES if (index := vocabulary.id_of(role)) is not None}
    if kind == "llama":  # SentencePiece's usual places
        usual = zip(("unknown", "bos", "eos"), ("<unk>", "<s>", "</s>"), tokens, strict=False)
        ids = {role: index for index, (role, name, token) in enumerate(usual) if name == token} | ids
    if len(tokens) > vocabulary.size or max(ids.values(), default=0) >= len(tokens):
        raise damaged(keys.path, f"its tokenizer has {len(tokens)} tokens, and its model {vocabulary.size}")
    roles = {role: tokens[index] for role, index in ids.items()}
    is_phi3 = (architecture, kind) == ("phi3", "llama")
    if kind == "llama":
        backend, adds_bos = _sentencepiece(keys, tokens, types, roles.get("unknown"), architecture), True
    elif kind == "gpt2":
        split = _split(keys, architecture, len(tokens))
        backend, adds_bos = _byte_level(keys, tokens, split), split.adds_bos
    else:
        raise keys.unsupported("model")
    backend.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=each != TokenType.USER_DEFINED,
                # No key says that Phi-3's marks take the white space after them.
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, each in zip(tokens, types, strict=True)
            if each in _WHOLE
        ]
    )
    before = ["bos"] * (keys.flag("add_bos_token", adds_bos) and "bos" in ids)
    after = ["eos"] * (keys.flag("add_eos_token", default=False) and "eos" in ids)
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": role, "ids": [ids[role]], "tokens": [roles[role]]} for role in before + after],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=str(keys.path),
        chat_template=_chat_template(templates),
        model_max_length=context,
        clean_up_tokenization_spaces=False,
        **{_ROLES[role]: token for role, token in roles.items()},
    )


def _chat_template(keys: Metadata) -> str | dict[str, str | None] | None:
    named = {key[1:]: keys.text(key) for key in keys.values if key.startswith(".")}
    usual = keys.text("") or None
    return named | ({"default": usual} if usual else {}) if named else usual


def _split(keys: Metadata, architecture: str, size: int) -> Split:
    name = keys.text("pre")
    if name in (None, "", "default"):
        name = "qwen2" if "qwen" in architecture else "llama3" if size == _LLAMA3_TOKENS else "gpt-2"
        if architecture != "gpt2":
            warnings.warn(
                f"{keys.path} does not say how its tokenizer splits text (tokenizer.ggml.pre), so {name} is "
                "assumed. Convert the model again to be sure.",
                stacklevel=1,
            )
    if name not in SPLITS:
        raise keys.unsupported("pre")
    return SPLITS[name]


def _stated_merges(keys: Metadata, ids: dict[str, int]) -> list[tuple[str, str]] | None:
    if (lines := keys.strings("merges")) is None:
        return None
    merges = []
    for line in lines:
        left, _, right = line.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise damaged(keys.path, f"tokenizer.ggml.merges has {line[:40]!r}, which makes no token")
        merges.append((left, right))
    return merges


def _byte_level(keys: Metadata, tokens: list[str], split: Split) -> Any:
    ids = {token: index for index, token in enumerate(tokens)}
    if (merges := _stated_merges(keys, ids)) is None:
        raise damaged(keys.path, "tokenizer.ggml.merges is missing")
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=split.keeps_words))
    if split.composes:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    keys: Metadata, tokens: list[str], types: list[int], unknown: str | None, architecture: str
) -> Any:
    ids = {token: index for index, token in enumerate(tokens)}
    merges = _stated_merges(keys, ids) or _merges_by_score(keys, tokens, types, ids)
    backend = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    # Where the space before a text goes is as in the models' own tokenizers, which the templates expect.
    if not keys.flag("add_space_prefix", not architecture.startswith("gemma")):
        backend.normalizer = normalizers.Replace(" ", _SPACE)
    else:
        steps.append(decoders.Strip(" ", left=1))
        if architecture == "phi3":
            backend.normalizer = normalizers.Sequence(
                [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
            )
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(steps)
    return backend


def _merges_by_score(
    keys: Metadata, tokens: list[str], types: list[int], ids: dict[str, int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the best score."""
    scores = keys.numbers("scores", len(tokens)) or [0] * len(tokens)
    normal = [index for index, each in enumerate(types) if each == TokenType.NORMAL]
    return [
        (token[:cut], token[cut:])
        for token in (tokens[index] for index in sorted(normal, key=lambda index: -scores[index]))
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
