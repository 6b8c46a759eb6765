"""A kernel is compared with the plain operators on first use, and is switched off if it fails."""

import warnings

import pytest
import torch

from meshwright.backends.kernel_checks import Kernel, KernelChecks
from meshwright.distributed.thread_world import run_ranks
from meshwright.lowering.codegen import generate
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value

X, W, Y = (Value(name, (3, 8), "float32") for name in "xwy")
PRODUCT = Op("aten.mul.Tensor", {"self": X, "other": W}, (Y,))


def program(checks, run, op=PRODUCT, writes=(), **options):
    fused = checks.delegate(Kernel("product", run, **options), [op], [Y], [X, W], writes)
    built = generate(RankGraph((X, W), [fused], (Y,)), [], {}, [], torch.device("cpu"))
    return lambda *inputs: built.run(inputs, {})[0]


def inputs():
    return torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)).unbind()


def refuse(x, w):
    raise RuntimeError("no kernel image")


def test_a_kernel_that_passes_is_compared_once():
    checks, calls, (x, w) = KernelChecks(), [], inputs()
    runs = [program(checks, lambda x, w: [calls.append(1) or x * w]) for _ in range(2)]
    for run in runs * 2:
        assert torch.equal(run(x, w), x * w)
    assert len(calls) == 1 + 4 and not checks.failures


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (refuse, "raised RuntimeError: no kernel image"),
        (lambda x, w: [x * w * 1.001], "result 0 is off by 0.001"),
        (lambda x, w: [x * w * torch.nan], "result 0 is off by nan"),
        (lambda x, w: [(x * w).double()], "result 0 is torch.float64"),
        (lambda x, w: [x * w.detach()], "gradient for input 1"),
        (lambda x, w: [x * w + (x - x.detach())], "gradient for input 0 is off"),
    ],
)
def test_a_fault_on_one_rank_switches_the_kernel_off_on_all(kernel, reason):
    def work(world):
        checks, calls = KernelChecks(), []
        run = program(checks, kernel if world.rank else lambda x, w: [calls.append(1) or x * w])
        x, w = (each.requires_grad_() for each in inputs())
        for _ in range(2):
            calls.clear()
            result = run(x, w)
            checks.agree(world)
            assert torch.equal(result, x * w) and torch.equal(torch.autograd.grad(result.sum(), x)[0], w)
        assert not calls and not checks.has_unreported

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_ranks(2, work)
    assert len(caught) == 2
    assert all("on rank 1" in str(each.message) and reason in str(each.message) for each in caught)


def test_noise_shows_a_fault_that_the_first_values_hide():
    checks, (x, w) = KernelChecks(), inputs()
    run = program(checks, lambda x, w: [x.clone()], takes_any_values=True)
    run(x, torch.ones(3, 8))
    assert torch.equal(run(x, w), x * w) and checks.has_unreported


def test_a_later_refusal_falls_back_but_bad_inputs_are_not_blamed_on_the_kernel():
    checks, (x, w) = KernelChecks(), inputs()
    run = program(checks, lambda x, w: [x * w] if len(x) == 3 else refuse(x, w))
    run(x, w)
    with pytest.raises(RuntimeError, match="must match"):
        run(x[:2], w)
    assert not checks.failures
    assert torch.equal(run(x[:2], w[:2]), x[:2] * w[:2]) and checks.has_unreported


@pytest.mark.parametrize("does_write", [True, False])
def test_a_write_is_checked_and_happens_once(does_write):
    checks, (x, w) = KernelChecks(), inputs()
    op, expected = PRODUCT.replace(target="aten.mul_.Tensor", has_side_effects=True), x * w
    program(checks, lambda x, w: [x.mul_(w) if does_write else x * w], op, [X])(x, w)
    assert torch.equal(x, expected) and checks.has_unreported != does_write
