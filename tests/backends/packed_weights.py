"""Quantized weights with random codes in every encoding, and a comparison of their methods."""

import torch

from meshwright.quantization.encoding import Encoding, Quantized, integers
from meshwright.quantization.packed import WORD, Packed
from meshwright.quantization.schemes import SCHEMES
from meshwright.quantization.weight import QuantizedWeight
from meshwright.weights.quantized.ggml import TYPES

ENCODINGS = {
    **SCHEMES,
    "gptq4": integers(4, 128, torch.float16, has_zeros=True),
    "gptq8": integers(8, 128, torch.float16, has_zeros=True),
    "e4m3": Encoding(8, 128, torch.float32, is_float=True),
    "codebook": Encoding(4, 64, torch.float32, levels=tuple(torch.linspace(-2, 2, 16).sinh().tolist())),
    **{name: kind.encoding for name, kind in TYPES.items()},
}


def weight_of(encoding, shape, dtype, device, cut=0, is_shuffled=False):
    """Its first group lacks `cut` columns, as if those were another rank's."""
    experts, rows, columns = (1, *shape)[-3:]
    generator, words = torch.Generator().manual_seed(rows), -(-columns // WORD)

    def numbers(low, high, width, dtype):
        return torch.randint(low, high, (rows, width), generator=generator).to(dtype)

    groups = (torch.arange(words) * WORD + cut) // encoding.group
    blocks, order = torch.arange(int(groups[-1]) + 1) // encoding.span, None
    if is_shuffled or columns % WORD:
        places = [torch.randperm(words * WORD, generator=generator) for _ in range(experts)]
        order = torch.stack(places) if is_shuffled else torch.arange(words * WORD).repeat(experts, 1)
        order = order.masked_fill(order >= columns, -1).int()
    packed = Packed.empty(
        encoding, (experts, rows, columns), groups.repeat(experts, 1).int(), blocks.int(), order
    )
    for expert in range(experts):
        scales, minima = (
            numbers(-999, 999, int(blocks[-1]) + 1, encoding.scale_dtype) / 65536 for _ in range(2)
        )
        zeros, subscales = (numbers(-8, 8, len(blocks), torch.int8) for _ in range(2))
        optional = (zeros, encoding.has_zeros), (subscales, encoding.span > 1), (minima, encoding.has_minima)
        codes = numbers(0, 1 << encoding.bits, words * WORD, torch.uint8)
        codes[(codes & 127 == 127) & encoding.is_float] = 0  # the readers refuse NaN
        packed.fill(expert, 0, Quantized(codes, scales, *(each if has else None for each, has in optional)))
    return QuantizedWeight(packed.to(torch.device(device)), len(shape), dtype, is_transposed=False)


def assert_like(weight, plain, counts):
    """Against the values of `plain`, in float64 on the host."""
    fast, dtype, device = weight.packed, weight.dtype, weight.device
    exact = plain.to(torch.device("cpu")).dense(torch.float64)
    rounding = max(torch.finfo(dtype).eps, 2e-6)

    def assert_near(found, wanted):
        assert (found.dtype, found.shape) == (dtype, wanted.shape) and found.is_contiguous()
        assert (found.cpu().double() - wanted).abs().max() <= 2 * rounding * wanted.abs().max()

    assert torch.equal(fast.dense(dtype).cpu(), exact.to(dtype))
    gradient = torch.randn(3, fast.rows).to(dtype)
    assert_near(fast.multiply_back(gradient.to(device), fast.experts - 1), gradient.double() @ exact[-1])
    if weight.ndim == 2:
        ids = torch.randint(fast.rows, (70,))
        assert torch.equal(fast.lookup(ids.to(device), dtype).cpu(), exact[0, ids].to(dtype))
    for count in counts:
        x, bias = torch.randn(count, fast.columns + 1).to(dtype), torch.randn(fast.rows).to(dtype)
        own, x = x.to(device)[:, 1:], x[:, 1:].double()
        if weight.ndim == 3:
            chosen = torch.randint(fast.experts + 1, (count,)).sort().values
            ends = (chosen[:, None] <= torch.arange(fast.experts)).sum(0).int()
            wanted = torch.cat([x @ exact.mT, x.new_zeros(1, count, fast.rows)])[chosen, torch.arange(count)]
            assert_near(fast.multiply_grouped(own, ends.to(device)), wanted)
        elif count % 2:
            assert_near(fast.multiply(own, bias.to(device)), x @ exact[0].T + bias)
        else:
            assert_near(fast.multiply(own), x @ exact[0].T)
