import pytest
import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from meshwright.backends.cpu import products
from tests.training.loop import training_on


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.heads, self.bias = nn.Parameter(torch.randn(2, 1, 4, 9, 8)), nn.Parameter(torch.randn(9, 9))

    def forward(self, query):
        masks = self.bias, torch.ones(9, 9, dtype=torch.bool).tril()
        keys, values = self.heads.expand(2, *query.shape)
        found = [F.scaled_dot_product_attention(query, keys, values, mask) for mask in masks]
        assert found[0].dtype == query.dtype
        return torch.stack(found).float().square().sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("extensions", [(), ("avx512_bf16", "avx512_fp16")], ids=["without", "with"])
def test_attention_is_wide_only_without_narrow_arithmetic(monkeypatch, dtype, extensions):
    monkeypatch.setattr(products, "processor", lambda: frozenset(extensions))
    query = torch.randn(3, 4, 9, 8, generator=torch.Generator().manual_seed(0)).to(dtype)

    def work(model, query=query):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each) or each, lambda each: each
        ):
            model(query=query).backward()
        is_narrow = any(each.dtype == dtype and each.ndim == 4 for each in saved)
        return is_narrow, torch.cat([mw.local(each.grad).flatten().float() for each in model.parameters()])

    ((is_narrow, ours),) = training_on(1, Attention().to(dtype), {"query": query}, work)
    (_, theirs), (_, exact) = work(Attention().to(dtype)), work(Attention().to(dtype).float(), query.float())
    assert is_narrow == bool(extensions)
    assert (ours - exact).norm() <= (theirs - exact).norm()


def test_a_rank_may_have_no_sample(monkeypatch):
    monkeypatch.setattr(products, "processor", frozenset)
    query = torch.randn(6, 4, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16()

    def work(model):
        (loss := model(query=query[:2])).backward()
        return loss, *(mw.local(each.grad) for each in model.parameters())

    found = training_on(3, Attention().bfloat16(), {"query": query}, work, strategy="data")
    for result in found:
        for ours, theirs in zip(result, work(Attention().bfloat16()), strict=True):
            assert (ours - theirs).norm() < 0.02 * theirs.norm()
