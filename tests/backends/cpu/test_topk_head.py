"""Top-k pruning changes no token, and nobody who can see logits finds any pruned."""

import threading

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

from meshwright.backends.cpu import topk_head
from meshwright.backends.cpu.library import library
from meshwright.hf.compat import CACHE
from tests.backends.cpu.test_instructions import both_ways
from tests.hf import tiny


def worst_case(weight, x):
    """Rows whose every element is rounded against x, and rows a little smaller that are rounded with it."""
    codes = (
        torch.randint(-100, 100, weight.shape[1:])
        + 0.49 * x[0].sign() * (torch.arange(len(weight)) % 2 * 2 - 1)[:, None]
    )
    codes[1::2, 1] -= x[0, 1].sign() * torch.arange(len(weight) // 2)
    codes[:, 0] = 127
    return codes, x


def with_special_rows(weight, x):
    weight[:6] *= torch.tensor([0, 1e-41, 1e30, -1e30, torch.nan, 1])[:, None]
    weight[5, 3] = torch.inf
    return weight, x


MATRICES = {
    "normal": lambda w, x: (w, x),
    "near ties": lambda w, x: (w[0] + 1e-6 * w, x),
    "ties": lambda w, x: (w[:4].repeat(len(w) // 4, 1), x),
    "peaks in x": lambda w, x: (w, x * torch.randn_like(x).mul(3).exp()),
    "peaks in the weight": lambda w, x: (w * torch.randn_like(w).mul(3).exp(), x),
    "worst rounding": worst_case,
    "special rows": with_special_rows,
    "x is zero": lambda w, x: (w, x * 0),
    "x is huge": lambda w, x: (w, x * 1e37),
    "x is no number": lambda w, x: (w, x.log()),
}


@pytest.mark.grid(keep="native")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_largest_results_are_those_of_the_whole_product(dtype):
    for name, make in MATRICES.items():
        for seed, (k, wanted) in enumerate([(7, 1), (64, 3), (100, 1), (333, 50), (1024, 1), (16, 256)]):
            torch.manual_seed(seed)
            weight, x = (each.to(dtype) for each in make(torch.randn(200, k), torch.randn(2, k)))
            bias = torch.randn(200).to(dtype) if seed % 2 else None
            (whole,) = both_ways("aten.linear.default", {"input": x, "weight": weight, "bias": bias})[1]()
            pruned, computed = topk_head._Coarse(library(), weight, bias).product(x, wanted)
            pruned = pruned.to(dtype)
            least = whole.nan_to_num(-torch.inf, torch.inf, -torch.inf).topk(min(wanted, 200)).values[:, -1:]
            expected = whole.masked_fill((whole < least) & pruned.isneginf(), -torch.inf)
            assert_close(pruned, expected, atol=0, rtol=0, equal_nan=True, msg=f"{name}, {k}: {{}}".format)
            assert name != "normal" or computed <= 2 * (2 * wanted + 5)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    """Its last product has a bias."""
    folder = tmp_path_factory.mktemp("phi")
    return folder, tiny.save_tiny(folder, "phi", num_hidden_layers=1, vocab_size=3001)


@pytest.fixture
def pruned(monkeypatch):
    """How many logits were wanted, for each product with top-k pruning."""
    calls, product = [], topk_head._Coarse.product
    monkeypatch.setattr(topk_head, "_FEWEST_BYTES", 1)
    monkeypatch.setattr(
        topk_head._Coarse, "product", lambda *args: (calls.append(args[2]), product(*args))[1]
    )
    return calls


def prefers_small(ids, scores):
    return -scores


def test_generate_picks_the_same_tokens(phi, pruned):
    first = phi[1].generate(**tiny.prompts()[1], max_new_tokens=3)[:, -1].tolist()
    cases = [
        ({}, 1),
        ({"eos_token_id": first, "min_new_tokens": 7}, 7),  # two processors ban the three
        ({"do_sample": True, "temperature": 2.0, "top_k": 20, "top_p": 0.95}, 20),
        ({"do_sample": True, "top_k": 0}, None),
        ({"repetition_penalty": 5.0}, None),
        ({"logits_processor": [prefers_small]}, None),
        ({"num_beams": 2}, None),
        ({"output_scores": True, "return_dict_in_generate": True}, None),
        ({"output_logits": True, "return_dict_in_generate": True}, None),
    ]

    def work(model):
        results, wanted = [], []
        for options, _ in cases:
            torch.manual_seed(0)
            before = len(pruned)
            output = model.generate(**tiny.prompts()[1], max_new_tokens=10, **options)
            results.append(
                {k: v for k, v in output.items() if k != CACHE} if isinstance(output, dict) else output
            )
            wanted.append(pruned[-1] if len(pruned) > before + 2 else None)
        return results, wanted

    for results, wanted in tiny.on_ranks(2, phi[0], work):
        assert_close(results, work(phi[1])[0], atol=1e-4, rtol=1e-4)
        assert wanted == [each for _, each in cases]


def test_callbacks_hooks_and_later_calls_see_every_logit(phi, pruned):
    def work(model):
        seen, prompt = [], tiny.prompts()[0]

        def criterion(ids, scores):
            seen.append(model(ids[:, -1:], **{CACHE: model(ids[:, :-1])[CACHE]}).logits)
            return torch.tensor([False])

        output = model.generate(
            **prompt, max_new_tokens=8, stopping_criteria=[criterion], return_dict_in_generate=True
        )
        seen.append(model(output.sequences[:, -1:], **{CACHE: output[CACHE]}).logits)
        model.lm_head.weight.data.neg_()
        seen.append(model.generate(**prompt, max_new_tokens=8))
        model.register_forward_hook(lambda _, args, output: seen.append(output.logits))
        model.generate(**prompt, max_new_tokens=8)
        return seen

    expected = torch.no_grad()(work)(type(phi[1]).from_pretrained(phi[0]))
    assert_close(tiny.on_ranks(1, phi[0], work)[0], expected, atol=1e-4, rtol=1e-4)
    assert len(pruned) == 2 * 7


def test_a_callback_with_the_loops_own_cache_sees_every_logit(phi, pruned):
    def work(model):
        seen, cache, prompt = [], DynamicCache(), tiny.prompts()[0]

        def looks_ahead(ids, scores):
            seen.append(model(ids[:, -1:], **{CACHE: cache}).logits)
            cache.crop(-1)
            return torch.tensor([False])

        model.generate(**prompt, max_new_tokens=8, stopping_criteria=[looks_ahead], **{CACHE: cache})
        return seen, model.generate(**prompt, max_new_tokens=8, **{CACHE: DynamicCache()})

    assert_close(tiny.on_ranks(1, phi[0], work)[0], work(phi[1]), atol=1e-4, rtol=1e-4)
    assert len(pruned) == 7


def test_a_hook_on_one_rank_sees_the_logits_of_all(phi, pruned):
    seen, first = [], threading.Lock()

    def work(model):
        if first.acquire(blocking=False):
            model.register_forward_hook(lambda _, args, output: seen.append(output.logits))
        model.generate(**tiny.prompts()[0], max_new_tokens=8)

    tiny.on_ranks(2, phi[0], work)
    assert len(seen) == 8 and all(each.isfinite().all() for each in seen)


CHANGES = [
    lambda head: head.weight.neg_(),
    lambda head: setattr(head.weight, "data", -head.weight),
    lambda head: head.bias[7].add_(100),
]


def test_a_callback_may_change_the_weights(phi, pruned, monkeypatch):
    def generate(model, change):
        def criterion(ids, scores):
            if ids.shape[1] == 9:
                change(model.lm_head)
                monkeypatch.setenv("MESHWRIGHT_NATIVE", "0")  # too late for programs that exist
            return torch.tensor([False])

        return model.generate(**tiny.prompts()[0], max_new_tokens=8, stopping_criteria=[criterion])

    def work(model):
        return [generate(model, change) for change in CHANGES]

    assert_close(tiny.on_ranks(1, phi[0], work)[0], work(type(phi[1]).from_pretrained(phi[0])))
    assert len(pruned) == 3 * len(CHANGES)


def test_logits_that_are_changed_after_the_product_are_not_pruned(tmp_path, pruned):
    whole = tiny.save_tiny(tmp_path, "cohere", num_hidden_layers=1, logit_scale=-1.0)

    def work(model):
        return model.generate(**tiny.prompts()[0], max_new_tokens=10)

    assert_close(tiny.on_ranks(2, tmp_path, work), [work(whole)] * 2)
    assert not pruned
