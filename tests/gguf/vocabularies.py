"""Vocabularies of 32 tokens, as the keys of a file."""

from gguf import TokenType

from tests.gguf.editing import edited

NORMAL, CONTROL, OWN = TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED
TEMPLATE = "{{ bos_token }}{% for each in messages %}{{ each.content }}<|im_end|>{% endfor %}"


def typed(*groups):
    pairs = [(token, int(kind)) for kind, tokens in groups for token in tokens.split()]
    pairs += [(f"[PAD{index}]", int(TokenType.UNUSED)) for index in range(len(pairs), 32)]
    return {"tokens": [token for token, _ in pairs], "token_type": [kind for _, kind in pairs]}


BYTE_LEVEL = typed(
    (CONTROL, "<s> <|endoftext|> <|im_end|> <|eom_id|>"),
    (OWN, "<think>"),
    (NORMAL, "h e l o Ġ 1 2 he ll hell hello 12 Ġhe"),
) | {
    "model": "gpt2",
    "pre": "qwen2",
    "merges": ["h e", "l l", "he ll", "1 2", "Ġ he"],
    "bos_token_id": 0,
    "eos_token_id": 2,
}
SENTENCEPIECE = typed(
    (TokenType.UNKNOWN, "<unk>"),
    (CONTROL, "<s> </s> <|end|>"),
    (TokenType.BYTE, "<0xC3> <0xA9>"),
    (NORMAL, "▁ h e l o he el lo ▁h"),
) | {"model": "llama", "scores": [0.0] * 11 + [-3.0, -1.0, -2.0, -4.0] + [0.0] * 17}


def with_vocabulary(path, vocabulary, name="llama", **changes):
    keys = {f"tokenizer.ggml.{key}": each for key, each in (vocabulary | changes).items()}
    return edited(path, name, keys | {"tokenizer.chat_template": TEMPLATE})
