"""The C kernels for quantized weights, against the plain methods."""

import pytest
import torch

from meshwright.backends.cpu.library import has_kernels_for
from meshwright.backends.cpu.quantized import NativePacked
from tests.backends.packed_weights import ENCODINGS, assert_like, weight_of
from tests.hf.tiny import on_ranks, save_tiny

SHAPES = [((150, 512), 0), ((37, 203), 24), ((1, 8), 0), ((3, 70, 296), 8)]
"""With the columns that a cut has taken from the first group."""


def check(encoding, shape, dtype, counts, **layout):
    weight = weight_of(encoding, shape, dtype, "cpu", **layout)
    plain, weight.packed = weight.packed, weight.packed.as_kind(NativePacked)
    assert_like(weight, plain, counts)


@pytest.mark.grid(keep="native")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_encoding_on_every_processor(each_processor, dtype):
    if not has_kernels_for({"float16"}):
        pytest.skip("this processor cannot convert the scales")
    for encoding in ENCODINGS.values():
        for index, (shape, cut) in enumerate(SHAPES):
            check(
                encoding,
                shape,
                dtype,
                (1, 2, 3, 4, 5, 9, 30),
                cut=cut % encoding.group,
                is_shuffled=index == 3,
            )


def test_threads_share_the_rows():
    torch.set_num_threads(3)
    try:
        check(ENCODINGS["Q4_K"], (200, 2304), torch.float32, (1, 4, 40))
        check(ENCODINGS["gptq8"], (100, 2304), torch.float16, (1, 300))
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("rows", [2, 20])
def test_a_row_that_is_extreme_or_not_finite_keeps_that_to_itself(rows):
    plain = weight_of(ENCODINGS["int4"], (40, 600), torch.bfloat16, "cpu").packed
    for special in (0.0, 1e-25, 1e25, torch.inf, torch.nan):
        x = torch.randn(rows, 600).bfloat16()
        x[0] *= special
        found, wanted = (
            plain.as_kind(NativePacked).multiply(x).double(),
            x.double() @ plain.dense(torch.float64)[0].T,
        )
        assert torch.equal(found.isfinite(), wanted.isfinite())
        assert not ((found - wanted).abs().amax(1) > 0.01 * wanted.abs().amax(1)).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_interpreter_runs_every_product_and_lookup(tmp_path, interpreted, dtype):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    with torch.no_grad():
        on_ranks(1, tmp_path, lambda model: model(torch.tensor([[3, 4]])), quantize="int4", dtype=dtype)
    assert interpreted.count("local.quantized_linear") == 8
    assert interpreted.count("local.quantized_lookup") == 1
