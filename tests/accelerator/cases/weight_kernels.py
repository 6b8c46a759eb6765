"""The kernels of quantized weights against the plain methods. They compile long, so they come late."""

from unittest import mock

import pytest
import torch

import meshwright as mw
from meshwright.backends.registry import backend_for
from meshwright.distributed.init import current_job
from meshwright.quantization.packed import Packed
from tests.accelerator import standin
from tests.accelerator.case import case
from tests.accelerator.cases.fusion import is_cuda, require_kernels
from tests.backends.packed_weights import ENCODINGS, assert_like, weight_of

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FIT_ASCEND = {"int8", "int4", "gptq4", "gptq8", "Q8_0", "Q4_0"}


def adopted(name, shape, dtype, **options):
    """The weight with the device's kernels, and as it was before."""
    weight = weight_of(ENCODINGS[name], shape, dtype, mw.device(), **options)
    plain = weight.packed
    backend_for(mw.device()).adopt_quantized([weight], current_job())
    return weight, plain


def has_kernels(weight):
    return type(weight.packed) is not Packed


def assert_same_bits(found, wanted):
    assert type(found) is Packed and found.tensors.keys() == wanted.tensors.keys()
    assert all(torch.equal(each, wanted.tensors[name]) for name, each in found.tensors.items())


def compare(name, shape, dtype, counts, fits_ascend, **options):
    weight, plain = adopted(name, shape, dtype, **options)
    assert has_kernels(weight) == (is_cuda() or fits_ascend), (name, shape)
    assert weight.nbytes < 1.2 * plain.nbytes
    assert_like(weight, plain, counts)
    if has_kernels(weight) and weight.packed.rows % 16 == 0:  # otherwise the padding may differ
        assert_same_bits(weight.packed.plain(), plain)


@case(on=("one",), seconds=240)
def every_encoding(folder):
    """The last tile is not full, and a cut passes through the first group."""
    require_kernels()
    for name, encoding in ENCODINGS.items():
        dtype = BF16 if encoding.scale_dtype == BF16 else F16
        compare(name, (37, 320), dtype, (1, 6, 33), name in FIT_ASCEND, cut=encoding.group // 128 * 64)


@case(on=("one",), seconds=180)
def awkward_shapes(folder):
    require_kernels()
    compare("Q5_K", (17, 301), F32, (1, 4, 40), False, cut=24, is_shuffled=True)
    compare("gptq4", (32, 256), F16, (1, 2, 130), True, is_shuffled=True)
    compare("gptq8", (16, 40), F16, (1, 2), True)
    compare("gptq4", (16, 256), BF16, (1,), False)  # bfloat16 would round its scales
    compare("int8", (16, 4104), BF16, (1, 2), True)  # its sums are split
    if not (is_cuda() and standin.guise()):  # the interpreter would take minutes
        compare("int4", (70_000, 64), BF16, (1, 5), True)


@case(on=("one",), seconds=180)
def experts(folder):
    """Some have no rows, and some rows have no expert."""
    require_kernels()
    compare("int4", (5, 32, 96), BF16, (1, 4, 9, 90, 300), True)
    compare("int8", (3, 20, 64), BF16, (2, 9), True)
    compare("Q4_0", (1, 16, 64), F16, (1, 9), True)
    compare("Q6_K", (3, 20, 267), F16, (2, 9), False, is_shuffled=True)


@case()
def a_wrong_kernel_is_switched_off_on_all_ranks(folder):
    require_kernels()
    weights = [weight_of(ENCODINGS[name], (32, 64), BF16, mw.device()) for name in ("int8", "int4")]
    before = [each.packed for each in weights]
    kind = type(adopted("int4", (32, 64), BF16)[0].packed)
    right, is_broken = kind.multiply, mw.rank() == mw.world_size() - 1

    def wrong(self, x, *args):
        return right(self, x, *args) * (1.1 if is_broken and self.encoding.bits == 4 and len(x) > 1 else 1)

    with mock.patch.object(kind, "multiply", wrong), pytest.warns(match="switched off: on rank .* is off by"):
        backend_for(mw.device()).adopt_quantized(weights, current_job())
    for weight, plain in zip(weights, before, strict=True):
        assert_same_bits(weight.packed, plain)
