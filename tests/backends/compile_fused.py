"""Compiles the fused Triton kernels to a cubin, as a launch on a GPU would. It needs no GPU.

Usage: compile_fused.py CAPABILITY... Prints, as JSON, how many variants each kernel has.
"""

import json
import sys
from collections import defaultdict
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from meshwright.backends.cuda.fused import gate, loss, norm, rotary, rows
from meshwright.backends.fusion.norms import NormForm

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def backward(results):
    torch.autograd.backward(results, [torch.empty_like(each) for each in results])


def decode(batch, tokens):
    def new(*shape):
        return torch.empty(shape, dtype=BF16)

    x = new(batch, tokens, 2048)
    norm.norm(x, x, new(2048), None, NormForm(1e-5, False, 0.0, BF16, BF16, BF16))
    q, k, _ = new(batch, tokens, 48, 64).transpose(1, 2).split((32, 8, 8), 1)
    rotary.rotate(new(batch, 1, tokens, 64), new(batch, 1, tokens, 64), (BF16, BF16), q, k)
    gate.gated(*new(batch, tokens, 2 * 8192).chunk(2, -1), "silu")


def train_and_the_rest():
    def new(dtype, *shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    form = NormForm(1e-6, offset=1.0, result=BF16)
    backward(
        norm.differentiable_rms_norm(new(F32, 2, 3, 576), new(BF16, 2, 3, 576), new(F32, 576), None, form)
    )
    backward(norm.differentiable_rms_norm(new(F16, 5, 8192), None, None, None, NormForm(1e-6)))
    x, weight = new(F16, 5, 7).detach(), new(F16, 7).detach()
    norm.norm(x, x, weight, weight, NormForm(1e-5, True, scaled=F16, result=F16))
    angles = torch.zeros(3, 24)
    backward(rotary.differentiable_rotate(angles, angles, (BF16, F32), *new(BF16, 2, 4, 3, 80).chunk(2, 1)))
    backward(gate.differentiable_gated(new(F32, 3, 100), new(F32, 3, 100), "gelu"))
    backward(gate.differentiable_gated(new(F16, 3, 4096), new(F16, 3, 4096), "gelu_tanh"))
    backward(loss.cross_entropy(new(BF16, 3, 50257), torch.zeros(3, dtype=torch.long), -100, 1))


def main():
    cubins = defaultdict(set)

    def compile_only(kernel, grid, *arguments, warps):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, num_warps=warps)
        assert compiled.asm["cubin"].startswith(b"\x7fELF")
        cubins[f"{kernel.fn.__name__} sm_{compiled.metadata.target.arch}"].add(compiled.hash)

    rows.launch, report = compile_only, {}
    for capability in map(int, sys.argv[1:]):
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda capability=capability: capability,
                get_current_stream=lambda _: 0,
                get_current_target=lambda capability=capability: GPUTarget("cuda", capability, 32),
            )
        )
        cubins.clear()
        for batch, tokens in ((1, 1), (1, 7), (16, 1), (3, 32), (2, 129)):
            decode(batch, tokens)
        decoding = {name: len(each) for name, each in cubins.items()}
        train_and_the_rest()
        report[capability] = {"decoding": decoding, "all": sorted(cubins)}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
