"""The passes that make a rank's program quicker must change no result."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.hf.compat import CACHE
from meshwright.lowering import kv_append
from tests.helpers import on_ranks
from tests.hf import tiny


def norm(x, dim=-1, power=2):
    return x * torch.rsqrt(x.pow(power).mean(dim, keepdim=True) + 1e-3)


def gelu(x, factor=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + factor * torch.pow(x, 3.0))))


def rotate(x, cut=3, dim=-1, swap=True):
    first, second = x.split((cut, 6 - cut), dim)
    turned = torch.cat((-second, first) if swap else (-first, second), dim)
    return x[0].sin() * turned + x * x[1].cos()


@pytest.mark.parametrize(
    ("function", "name", "is_fused"),
    [
        (norm, "rms_norm", True),
        (lambda x: norm(x, 1), "rms_norm", False),
        (lambda x: norm(x, power=4), "rms_norm", False),
        (lambda x: norm(x.bfloat16()), "rms_norm", False),
        (gelu, "gelu", True),
        (lambda x: gelu(x, 0.04), "gelu", False),
        (rotate, "roll", True),
        (lambda x: rotate(x, cut=2), "roll", False),
        (lambda x: rotate(x, dim=1), "roll", False),
        (lambda x: rotate(x, swap=False), "roll", False),
        (lambda x: x[:, None].transpose(0, 1) * 1 + 1, "permute", False),
        (lambda x: x.transpose(0, 1).flatten(), "permute", True),
    ],
)
def test_only_the_exact_chain_is_replaced(function, name, is_fused):
    x = torch.randn(3, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    class Fixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.x = torch.nn.Parameter(x)

        def forward(self):
            return function(self.x)

    def results(model):
        output = model()
        return output, torch.autograd.grad(output.cos().sum(), model.x)

    ((actual, source),) = on_ranks(
        1, Fixed(), (), lambda model: (results(model), mw.program_of(model)), train=True
    )
    assert_close(actual, results(Fixed()))
    assert (f"{name}(" in source) == is_fused


def test_a_cache_grows_in_place_and_can_still_be_continued_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(kv_append, "_FEWEST_BYTES", 1)
    whole = tiny.save_tiny(tmp_path, "llama", num_hidden_layers=1)

    @torch.no_grad()
    def work(model):
        cache, logits, places = model(torch.tensor([[5, 6]]))[CACHE], [], set()
        for step in range(40):
            if step == 20:
                other = copy.copy(cache)
                other.layers = [copy.copy(layer) for layer in cache.layers]
            logits.append(model(torch.tensor([[step]]), **{CACHE: cache}).logits)
            places.add(cache.layers[0].keys.untyped_storage().nbytes())
        logits += [model(torch.tensor([[7]]), **{CACHE: each}).logits for each in (other, cache)]
        return logits, len(places)

    for logits, sizes in tiny.on_ranks(2, tmp_path, work):
        assert_close(logits, work(whole)[0])
        assert sizes == 3


@pytest.mark.parametrize("scale", [0.0, 1.0, 1e30, float("nan")])
def test_the_norm_of_one_row(scale):
    x = torch.arange(7.0).view(1, 1, 7) * scale
    ((actual, source),) = on_ranks(1, norm, (x,), lambda model: (model(x), mw.program_of(model)))
    assert_close(actual, norm(x), equal_nan=True)
    assert "rms_norm(" in source
