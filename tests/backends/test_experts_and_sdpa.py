"""The accelerators' passes for experts and attention, run on CPU tensors and watched operator by operator."""

import itertools
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.backends.ascend import experts as ascend
from meshwright.backends.base import Backend
from meshwright.backends.cuda import experts as cuda
from meshwright.backends.cuda.sdpa import SUIT_SDPA
from meshwright.backends.experts import one_by_one, without_waiting
from meshwright.runtime import engine
from tests.helpers import on_ranks


@pytest.fixture
def backend(monkeypatch):
    def use(own, capability=(9, 0)):
        monkeypatch.setattr(engine, "backend_for", lambda *_: Backend((own,)))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    return use


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen[operator._opname] = (args, torch.backends.cuda.cudnn_sdp_enabled())
        return operator(*args, **kwargs or {})


def sorted_rows(rows, experts, dtype=torch.float32):
    """Experts with odd numbers get none."""
    torch.manual_seed(rows)
    chosen = torch.randint(experts // 2, (rows,)) * 2
    return torch.randn(rows, 16, dtype=dtype), chosen.bincount(minlength=experts).cumsum(0).int()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, 32, 16))

    def forward(self, rows, ends):
        return F.grouped_mm(rows, self.weight.mT, offs=ends)


@pytest.mark.parametrize("rows", [1, 2, 7, 256])
@pytest.mark.parametrize("transposed", [False, True])
def test_few_rows_need_no_value_on_the_host(rows, transposed):
    x, ends = sorted_rows(rows, 8)
    weights = torch.randn(8, 32, 16).mT if transposed else torch.randn(8, 16, 32)
    weights[1::2] = torch.nan
    tensors, expected = (x, weights, ends), F.grouped_mm(x, weights, offs=ends)
    assert_close(without_waiting(None, tensors, ()), [expected])
    assert_close(one_by_one(None, tensors, ()), [expected])
    assert without_waiting(None, [each.to("meta") for each in tensors], ())[0].shape == expected.shape


@pytest.mark.parametrize(
    ("dtype", "capability", "rows", "is_torchs"),
    [
        (torch.bfloat16, (9, 0), 2, True),
        (torch.bfloat16, (8, 0), 2, False),
        (torch.float32, (9, 0), 2, False),
        (torch.float32, (9, 0), 257, True),
    ],
)
def test_cuda_keeps_torchs_product_where_it_does_not_wait_or_rows_are_many(
    backend, dtype, capability, rows, is_torchs
):
    backend(cuda.EXPERTS, capability)
    model, args = Experts().to(dtype), sorted_rows(rows, 8, dtype)

    def run(split):
        split(*args)
        with Calls() as calls:
            return split(*args), "_grouped_mm" in calls.seen

    assert_close(on_ranks(2, model, args, run)[0], (model(*args), is_torchs))


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    """As torch_npu documents it."""
    assert (split_item, group_list_type, group_list.dtype) == (3, 0, torch.int64)
    edges = list(itertools.pairwise([0, *group_list.tolist()]))
    with torch.no_grad():
        if group_type == 0:
            return [torch.cat([x[0][a:b] @ matrix for (a, b), matrix in zip(edges, weight[0], strict=True)])]
        assert group_type == 2 and x[0].T.is_contiguous()
        return [torch.stack([x[0][:, a:b] @ weight[0][a:b] for a, b in edges])]


@pytest.mark.parametrize("works", [True, False])
def test_ascend_trains_with_its_own_product_or_without_any(backend, works, monkeypatch, recwarn):
    backend(ascend.EXPERTS)
    own = types.SimpleNamespace(npu_grouped_matmul=npu_grouped_matmul if works else None)
    monkeypatch.setitem(vars(torch.ops), "npu", own)
    model, (x, ends) = Experts(), sorted_rows(9, 8)

    def run(called):
        rows = x.clone().requires_grad_()
        with Calls() as calls:
            result = called(rows, ends)
        gradients = torch.autograd.grad(result.square().sum(), [rows, called.weight])
        return result, *gradients, "_grouped_mm" in calls.seen

    found = on_ranks(1, model, (x.clone().requires_grad_(), ends), run, train=True)[0]
    assert_close(found, (*run(model)[:3], False), rtol=1e-4, atol=1e-4)
    assert any("npu_grouped_matmul kernel is switched off" in str(each.message) for each in recwarn) != works


@pytest.mark.parametrize(
    ("dtype", "capability", "length", "heads"),
    [
        (torch.bfloat16, (9, 0), 5, (6, 2)),
        (torch.float16, (7, 5), 5, (6, 6)),
        (torch.float32, (9, 0), 5, (6, 6)),
        (torch.float32, (9, 0), 1, (2, 2)),
    ],
)
def test_heads_stay_grouped_only_for_flash_attention(backend, dtype, capability, length, heads):
    backend(SUIT_SDPA, capability)
    args = [torch.randn(2, count, size, 8, dtype=dtype) for count, size in ((6, length), (2, 5), (2, 5))]

    def attend(*tensors):
        # A model's weights fix these sizes.
        assert [each.shape[1::2] for each in tensors] == [(6, 8), (2, 8), (2, 8)]
        return F.scaled_dot_product_attention(*tensors, is_causal=length > 1, enable_gqa=True)

    def run(split):
        split(*args)
        with torch.inference_mode(), Calls() as calls:
            result = split(*args)
        (query, key, *_), has_cudnn = calls.seen["scaled_dot_product_attention"]
        return result, (query.shape[1], key.shape[1]), has_cudnn

    assert_close(on_ranks(1, attend, args, run)[0], (attend(*args), heads, dtype == torch.float32))
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("mask_heads", "heads"), [(1, (2, 2)), (6, (6, 6))])
def test_a_step_repeats_keys_only_if_each_head_has_its_own_mask(backend, mask_heads, heads):
    backend(SUIT_SDPA, (9, 0))
    args = [torch.randn(3, count, size, 8) for count, size in ((6, 1), (2, 5), (2, 5))]
    args.append(torch.randn(3, mask_heads, 1, 5))

    def attend(query, key, value, mask):
        assert [each.shape[1::2] for each in (query, key, value)] == [(6, 8), (2, 8), (2, 8)]
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    def run(split):
        split(*args)
        with torch.inference_mode(), Calls() as calls:
            result = split(*args)
        (query, key, *_), _ = calls.seen["scaled_dot_product_attention"]
        return result, (query.shape[1], key.shape[1])

    assert_close(on_ranks(1, attend, args, run)[0], (attend(*args), heads))
