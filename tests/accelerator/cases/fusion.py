"""Fused kernels and merged products against the unsplit model, and what happens when one is broken."""

import contextlib
import copy
import warnings
from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.backends.ascend.fusing import has_fused_operators
from meshwright.backends.cuda.support import can_run_triton
from meshwright.runtime.module import engine_of
from tests.accelerator import standin
from tests.accelerator.case import Skip, case
from tests.accelerator.models import require_bfloat16, saved
from tests.hf.tiny import VOCABULARY, tiny_config

MERGED = "merged product"
NORM, ROTARY, GATE = range(3)
NAMES = {
    "cuda": ("fused norm", "rotary embedding", "gated activation"),
    "npu": ("npu_rms_norm", "npu_rotary_mul", "npu_swiglu"),
}


def is_cuda():
    return mw.device().type == "cuda"


def require_kernels():
    can_run = {"cuda": can_run_triton, "npu": has_fused_operators}.get(mw.device().type)
    if not (can_run and can_run(mw.device())):
        raise Skip("These devices have no fused kernels.")
    require_bfloat16()


def named(*kinds):
    return {kind if isinstance(kind, str) else NAMES[mw.device().type][kind] for kind in kinds}


def used(model):
    """The kernels that have passed their check. None may have failed it."""
    checks = engine_of(model).kernel_checks
    assert not checks.failures, checks.failures
    return {case[0] for case in checks.passed}


def patched(applies, *args, **options):
    return mock.patch(*args, **options) if applies else contextlib.nullcontext()


def parallelize(*args, **options):
    """For stated hardware, so that the plan does not follow this machine's load."""
    return mw.parallelize(*args, hardware="h100" if is_cuda() else "ascend-910b3", **options)


def shaken(model, dtype=torch.float32):
    require_kernels()
    with torch.no_grad():  # biases of zero and norms of one would hide mistakes
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(mw.device(), dtype)


def tiny(model_type="llama", dtype=torch.float32, **changes):
    config = tiny_config(model_type, **{"num_hidden_layers": 2, "use_cache": False} | changes)
    return shaken(AutoModelForCausalLM.from_config(config), dtype).eval()


def tokens(*shape):
    return torch.randint(2, VOCABULARY, shape).to(mw.device())


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def as_accurate(actual, plain, exact):
    """In half precision, rounding in another order moves a result about as far as rounding does."""
    assert error(actual.cpu(), exact.cpu()) <= 2 * error(plain.cpu(), exact.cpu()) + 1e-5


@torch.no_grad()
def compare_logits(model_type, dtype, kernels, **changes):
    whole = tiny(model_type, dtype, **changes)
    exact, split = copy.deepcopy(whole).float(), parallelize(whole, (tokens(3, 5),), strategy="tensor")
    for ids in (tokens(3, 5), tokens(2, 11)):
        as_accurate(split(ids).logits, whole(ids).logits, exact(ids).logits)
    assert used(split) == kernels, used(split)


@case(on=("shared", "each"))
def llama_with_biases_in_float16(folder):
    compare_logits("llama", torch.float16, named(MERGED, NORM, ROTARY, GATE), attention_bias=True)


@case(on=("one", "each"))
def gemma(folder):
    """Its norms add 1 to their weights, and some are of each head."""
    compare_logits("gemma3_text", torch.bfloat16, named(MERGED, NORM, ROTARY, *[GATE] * is_cuda()))


@case(on=("one", "each"))
def phi(folder):
    """It has layer norms, rotates a part of each head, and spells out its GELU."""
    compare_logits("phi", torch.bfloat16, named(MERGED, ROTARY, "GELU", *[NORM] * is_cuda()))


@case(on=("each",))
def a_rank_without_heads(folder):
    compare_logits("llama", torch.float32, mock.ANY, num_attention_heads=1, num_key_value_heads=1)


def compare_gradients(whole, kernels, autocast=False, **options):
    ids = tokens(2, 7)
    call = {"input_ids": ids, "labels": ids.masked_fill(ids < 20, -100)}

    def step(model, autocast):
        model.zero_grad()
        with torch.autocast(mw.device().type, torch.bfloat16, enabled=autocast):
            loss = model(**call).loss
        loss.backward()
        return loss.detach()

    def gradients(model):
        return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

    split = parallelize(whole.train(), (), call, train=True, **options)
    exact = (step(whole, False), gradients(whole))
    plain = (step(whole, autocast), gradients(whole))
    with patched(is_cuda(), "meshwright.backends.cuda.fused.selection.FEWEST_ELEMENTS", 1):
        assert_close(step(split, autocast), plain[0], rtol=1e-2 if autocast else 1e-5, atol=0)
    assert gradients(split).keys() == plain[1].keys()
    with torch.no_grad():
        for each in split.parameters():
            each.copy_(each if each.grad is None else each.grad)
    found = mw.full_state_dict(split)
    for name in plain[1]:
        as_accurate(found[name], plain[1][name], exact[1][name])
    assert used(split) >= kernels, used(split)


@case(on=("shared", "each"))
def training_with_recomputation(folder):
    compare_gradients(tiny(), named(NORM, ROTARY, *[GATE] * is_cuda()), strategy="tensor", recompute=True)


@case(on=("one", "each"))
def training_under_autocast(folder):
    """Two ranks may split the classes of the loss, and then have a loss of their own."""
    kernels = named(
        NORM, ROTARY, *[GATE] * is_cuda(), *["cross entropy"] * (is_cuda() and mw.world_size() == 1)
    )
    compare_gradients(tiny(), kernels, autocast=True, strategy="fsdp")


@case(on=("one",))
def training_of_some_weights_only(folder):
    whole = tiny("gemma2")
    for name, parameter in whole.named_parameters():
        parameter.requires_grad = "q_proj" in name
    compare_gradients(whole, named(NORM, ROTARY), strategy="data")


@case(on=("each",))
def launches_of_a_llama_layer(folder):
    """Ascend writes only contiguous keys and values to its pages, which for several rows takes two copies."""
    if not standin.guise():
        raise Skip("Only the stand-in counts launches.")

    def launches(layers):
        path = saved(
            folder, num_hidden_layers=layers, num_attention_heads=4, num_key_value_heads=2, head_dim=24
        )
        model = mw.from_pretrained(path, dtype="bfloat16", progress=False)
        with standin.counting() as counts:
            model.generate(tokens(2, 3), max_new_tokens=4, do_sample=False)
        assert used(model) >= named(MERGED, NORM, ROTARY, GATE)
        return Counter(counts.captured)

    layer = launches(2) - launches(1)
    copies = 0 if is_cuda() else layer.pop("copy_", 0)
    assert layer.total() == 12 and copies <= 2, layer
    return {"launches": layer.total() + copies}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(24, 1e-5), nn.Linear(24, 40), nn.Linear(24, 40)
        self.down = nn.Linear(40, 24)

    def forward(self, x, residual):
        total = x + residual
        normed = self.norm(total)
        return total + self.down(F.silu(self.gate(normed)) * self.up(normed))


def gated():
    whole, inputs = shaken(Gated()), torch.randn(2, 3, 24).to(mw.device()).unbind()
    shard = {"gate.weight": ("ranks", None), "up.weight": ("ranks", None), "norm.weight": (None,)}
    return whole, parallelize(whole, inputs, shard=shard), inputs


@case()
@torch.no_grad()
def merged_weights_are_held_once_and_can_be_changed_and_saved(folder):
    whole, split, inputs = gated()
    gate, up = (split.get_parameter(f"{name}.weight") for name in ("gate", "up"))
    assert gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    assert gate.untyped_storage().nbytes() == gate.nbytes + up.nbytes
    assert_close(split(*inputs), whole(*inputs))
    assert used(split) == named(MERGED, NORM, GATE)
    assert_close(mw.full_state_dict(split), whole.state_dict(), check_device=False)

    mw.save(folder / "checkpoint", split)
    up.mul_(2)
    assert error(split(*inputs), whole(*inputs)) > 0.01
    mw.load(folder / "checkpoint", split)
    assert_close(split(*inputs), whole(*inputs))

    up.data, whole.up.weight.data = up.data * 3, whole.up.weight.data * 3
    assert_close(split(*inputs), whole(*inputs))


class Writes(Gated):
    def forward(self, x, residual):
        activated = F.silu(x)
        x.mul_(2)
        return super().forward(activated * residual, residual + 1)


@case()
@torch.no_grad()
def a_chain_that_reads_written_memory_stays(folder):
    whole, (x, residual) = shaken(Writes()), torch.randn(2, 3, 24).to(mw.device())
    split = parallelize(whole, (x.clone(), residual), strategy="tensor")
    assert_close(split(x.clone(), residual), whole(x.clone(), residual))
    assert used(split) == named(MERGED, NORM, GATE), used(split)


@case()
@torch.no_grad()
def a_kernel_broken_on_one_rank_is_switched_off_on_all(folder):
    last = mw.world_size() - 1
    place = "meshwright.backends.cuda.fused.gate.rows.strides" if is_cuda() else "torch_npu.npu_swiglu"
    wrong = (lambda _: (0, 0, 0)) if is_cuda() else (lambda x, dim: x.chunk(2, dim)[0])
    for fault, reason in ((wrong, "is off by"), (RuntimeError("no kernel image"), "no kernel image")):
        whole, split, inputs = gated()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with patched(mw.rank() == last, place, side_effect=fault):
                assert_close(split(*inputs), whole(*inputs))
            with standin.counting() as counts:
                assert_close(split(*inputs), whole(*inputs))
        (text,) = [str(each.message) for each in caught if min(named(GATE)) in str(each.message)]
        assert f"on rank {last}" in text and reason in text
        assert not standin.guise() or "silu" in counts.launches
