"""Each spelling of a chain on its own, at awkward sizes and strides, with its gradients."""

import torch
import torch.nn.functional as F
from torch import nn

import meshwright as mw
from tests.accelerator import standin
from tests.accelerator.case import Skip, case
from tests.accelerator.cases.fusion import as_accurate, is_cuda, patched, require_kernels, used

NORM, ROTARY, GATE, LOSS = "fused norm", "rotary embedding", "gated activation", "cross entropy"


def rms(x, dim=-1, power=2):
    wide = x if x.dtype == torch.float64 else x.float()
    return (wide * torch.rsqrt(wide.pow(power).mean(dim, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x, angles, swap=True):
    """The two halves of the angles differ, which in a model they do not."""
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat((-second, first) if swap else (-first, second), -1) * angles.sin()


def loss(x, reduction):
    wide = x if x.dtype == torch.float64 else x.float()
    logits = wide.flatten(0, -2)
    rows = torch.arange(len(logits), device=x.device)
    target = (rows * 7 % x.shape[-1]).masked_fill(rows % 3 == 1, -100)
    return F.cross_entropy(logits, target, reduction=reduction)


def norm_of_a_sum_that_is_needed_earlier(x, y):
    total = x + y
    return total.sin() + rms(total)


CHAINS = {
    "add and norm": (lambda x, y: rms(total := x + y) * y[0, 0, 0] + total, {NORM}),
    "sum needed earlier": (norm_of_a_sum_that_is_needed_earlier, {NORM}),
    "norm of strided rows": (lambda x, y: rms(x.transpose(1, 2)[..., 1:]), {NORM}),
    "norm of columns": (lambda x, y: rms(x, 2), set()),
    "norm of fourth powers": (lambda x, y: rms(x, power=4), set()),
    "rotation": (lambda x, y: rotated(x.transpose(1, 2), y[:1, :, :1].transpose(1, 2).detach()), {ROTARY}),
    "rotation by learned angles": (lambda x, y: rotated(x, y[0]), set()),
    "no rotation": (lambda x, y: rotated(x, y.detach(), swap=False), set()),
    "silu": (lambda x, y: F.silu(x[..., 1::2]) * y[..., ::2], {GATE}),
    "gelu": (lambda x, y: y * F.gelu(x), {GATE}),
    "tanh gelu": (lambda x, y: F.gelu(x, approximate="tanh") * y, {GATE}),
    "broadcast gate": (lambda x, y: F.silu(x) * y[0], set()),
    "mean loss": (lambda x, y: loss(x, "mean"), {LOSS}),
    "each row's loss": (lambda x, y: loss(x, "none"), {LOSS}),
}


class Chain(nn.Module):
    def __init__(self, function, values):
        super().__init__()
        self.function, (self.x, self.y) = function, map(nn.Parameter, values.clone())

    def forward(self):
        return self.function(self.x, self.y)


def outcome(model):
    result = model()
    weights = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape)
    gradients = torch.autograd.grad((result * weights).sum(), list(model.parameters()), allow_unused=True)
    return [result.detach(), *gradients]


def compare(name, dtype, shape):
    function, kernels = CHAINS[name]
    values = (3 * torch.randn(2, *shape)).to(mw.device(), dtype)
    whole = Chain(function, values)
    split = mw.parallelize(whole, train=True)
    with patched(True, "meshwright.backends.cuda.fused.selection.FEWEST_ELEMENTS", 1):
        found = outcome(split)
    for own, plain, exact in zip(
        found, outcome(whole), outcome(Chain(function, values.double())), strict=True
    ):
        assert (own is None) == (plain is None), name
        if own is not None:
            assert own.dtype == plain.dtype, name
            as_accurate(own, plain, exact)
    assert used(split) == kernels, (name, used(split))


def require_triton():
    require_kernels()
    if not is_cuda():
        raise Skip("These kernels are Triton's.")


@case(on=("one",))
def only_the_exact_chain_is_fused(folder):
    require_triton()
    for name in CHAINS:
        compare(name, torch.float32, (2, 5, 7, 22))


@case(on=("one",), seconds=180)
def rows_of_many_tiles(folder):
    """The stand-in's interpreter is too slow for as many rows as a GPU gets."""
    require_triton()
    rows = (1, 3, 2) if standin.guise() else (3, 67, 11)
    for name, width in (("add and norm", 4096), ("rotation", 128), ("silu", 2600), ("mean loss", 9001)):
        with patched(standin.guise(), "meshwright.backends.cuda.fused.norm._MOST_TERMS", 4):
            compare(name, torch.bfloat16, (*rows, width))
