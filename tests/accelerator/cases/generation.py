"""Generation against the unsplit model, at batch sizes and lengths that the plan has not seen."""

import torch

import meshwright as mw
from tests.accelerator.case import case
from tests.accelerator.models import logits_along, plain, prompt, require_bfloat16, saved, shortfall

SIZES = ((1, 5), (1, 19), (3, 11), (1, 1))
GREEDY = {"max_new_tokens": 5, "do_sample": False}


def same_tokens(path, sizes, **options):
    model, whole = mw.from_pretrained(path, dtype="float32", progress=False, **options), plain(path)
    for size in sizes:
        inputs = prompt(*size)
        tokens, expected = (each.generate(**inputs, **GREEDY) for each in (model, whole))
        assert tokens.device == mw.device() and tokens.tolist() == expected.tolist(), size
    ours, theirs = (logits_along(each, inputs, tokens) for each in (model, whole))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)
    return {"largest error of a logit": (ours - theirs).abs().max().item()}


@case()
def float32(folder):
    return same_tokens(saved(folder), SIZES)


@case()
def bfloat16(folder):
    """Rounding may change a token, so each must be as near to float32's best as bfloat16 can tell."""
    require_bfloat16()
    path = saved(folder)
    model, narrow = mw.from_pretrained(path, dtype="bfloat16", progress=False), plain(path, torch.bfloat16)
    wide = plain(path, torch.bfloat16).float()
    for size in SIZES[1:3]:
        inputs = prompt(*size)
        tokens = model.generate(**inputs, **GREEDY)
        exact = logits_along(wide, inputs, tokens)
        rounding = (logits_along(narrow, inputs, tokens) - exact).abs().max().item()
        assert shortfall(exact, tokens) <= 4 * rounding, size
    error = (logits_along(model, inputs, tokens) - exact).abs().max().item()
    assert error <= 3 * rounding
    return {"largest error of a logit": error, "the plain model's": rounding}


@case(on=("shared", "each"))
def a_rank_without_heads(folder):
    return same_tokens(saved(folder, num_key_value_heads=1, tie_word_embeddings=True), SIZES[:1])


@case(on=("one",))
def other_architectures(folder):
    """Biases and learned positions; sliding windows and capped logits; experts."""
    models = ("gpt2", "gemma2", "mixtral")
    return {name: max(same_tokens(saved(folder, name), SIZES[1:2]).values()) for name in models}
