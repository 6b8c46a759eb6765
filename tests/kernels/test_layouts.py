import itertools

import pytest
import torch

from meshwright.devices.ascend import layouts
from meshwright.devices.ascend.formats import soc_family, soc_name, weights_are_nz
from meshwright.devices.profiles import BUILT_IN
from meshwright.errors import MeshwrightError
from meshwright.kernels.ascend.packing import pack, unpack

SHAPES = [
    ("NCHW", (8, 512, 5, 5), "float16", "NC1HWC0", (8, 32, 5, 5, 16)),
    ("NCHW", (8, 512, 5, 5), "float32", "NC1HWC0", (8, 32, 5, 5, 16)),
    ("NCHW", (8, 512, 5, 5), "int8", "NC1HWC0", (8, 16, 5, 5, 32)),
    ("NCHW", (8, 512, 5, 5), "int4", "NC1HWC0", (8, 8, 5, 5, 64)),
    ("HWCN", (5, 5, 512, 8), "float16", "NC1HWC0", (8, 32, 5, 5, 16)),
    ("NCHW", (48, 512, 5, 5), "float16", "FRACTAL_Z", (800, 3, 16, 16)),
    ("NCHW", (48, 512, 5, 5), "int8", "FRACTAL_Z", (400, 3, 16, 32)),
    ("HWCN", (5, 5, 512, 48), "int4", "FRACTAL_Z", (200, 3, 16, 64)),
    (None, (18, 34), "float32", "FRACTAL_NZ", (3, 2, 16, 16)),
    (None, (1, 18, 34), "float16", "FRACTAL_NZ", (1, 3, 2, 16, 16)),
    (None, (1, 18, 34), "int8", "FRACTAL_NZ", (1, 2, 2, 16, 32)),
    (None, (1, 18, 134), "int4", "FRACTAL_NZ", (1, 3, 2, 16, 64)),
    (None, (8, 1000), "float16", "FRACTAL_NZ", (63, 1, 16, 16)),
    (None, (34,), "float16", "FRACTAL_NZ", (1, 3, 16, 16)),
    ("NCDHW", (8, 512, 9, 5, 5), "float16", "NDC1HWC0", (8, 9, 32, 5, 5, 16)),
    ("NCDHW", (8, 512, 9, 5, 5), "int8", "NDC1HWC0", (8, 9, 16, 5, 5, 32)),
    ("NCHW", (4, 33, 7, 7), "float16", "NDC1HWC0", (4, 1, 3, 7, 7, 16)),
]


@pytest.mark.parametrize(("origin", "shape", "dtype", "format", "stored"), SHAPES)
def test_stored_shapes(origin, shape, dtype, format, stored):
    assert layouts.stored_shape(shape, dtype, format, origin) == stored


def test_groups_share_blocks():
    assert layouts.grouped_filter_shape((48, 512, 5, 5), "float16", 1) == (800, 3, 16, 16)
    assert layouts.grouped_filter_shape((32, 1, 3, 3), "float16", 32) == (18, 1, 16, 16)


def place(format, at, size, c0):
    n, c, d, h, w = (at.get(name, 0) for name in "NCDHW")
    return {
        "FRACTAL_NZ": lambda: (d, w // c0, h // 16, h % 16, w % c0),
        "NC1HWC0": lambda: (n, c // c0, h, w, c % c0),
        "FRACTAL_Z": lambda: ((c // c0 * size["H"] + h) * size["W"] + w, n // 16, n % 16, c % c0),
        "NDC1HWC0": lambda: (n, d, c // c0, h, w, c % c0),
    }[format]()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("format", "names", "shape"),
    [
        ("FRACTAL_NZ", "DHW", (2, 18, 34)),
        ("NC1HWC0", "NCHW", (2, 35, 3, 2)),
        ("NC1HWC0", "NHWC", (2, 3, 2, 35)),
        ("FRACTAL_Z", "NCHW", (18, 35, 3, 2)),
        ("FRACTAL_Z", "HWCN", (3, 2, 35, 18)),
        ("NDC1HWC0", "NCDHW", (2, 35, 4, 3, 2)),
        ("NDC1HWC0", "NDHWC", (2, 4, 3, 2, 35)),
        ("NDC1HWC0", "NCHW", (2, 35, 3, 2)),
    ],
)
def test_every_element_goes_to_its_place_and_the_rest_is_zero(format, names, shape, dtype):
    tensor = torch.randint(1, torch.iinfo(dtype).max, shape, dtype=dtype)
    packed = pack(tensor, format, names)
    expected, values = torch.zeros_like(packed).numpy(), tensor.numpy()
    for index in itertools.product(*map(range, shape)):
        c0 = 32 if dtype == torch.int8 else 16
        expected[
            place(format, dict(zip(names, index, strict=True)), dict(zip(names, shape, strict=True)), c0)
        ] = values[index]
    assert packed.is_contiguous() and (packed.numpy() == expected).all()
    assert torch.equal(unpack(packed, shape, format, names), tensor)


@pytest.mark.parametrize("shape", [(), (34,), (16, 16), (0, 5), (5, 0), (0, 3, 20), (2, 3, 17, 1)])
def test_nz_keeps_the_bits_in_new_memory(shape):
    tensor = torch.randint(-(2**15), 2**15, shape[::-1], dtype=torch.int16).permute(
        list(range(len(shape)))[::-1]
    )
    packed = pack(tensor.view(torch.bfloat16), "FRACTAL_NZ")
    back = unpack(packed, shape, "FRACTAL_NZ")
    assert packed.numel() == layouts.nz_elements(shape, "bfloat16")
    assert torch.equal(back.view(torch.int16), tensor)
    assert not tensor.numel() or len({each.data_ptr() for each in (tensor, packed, back)}) == 3


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: pack(torch.ones(3, 4), "NC1HWC0"), "has 2 dims"),
        (lambda: pack(torch.ones(3, 4), "NZ"), "not a private format"),
        (lambda: pack(torch.ones(1, 2, 3, 4), "FRACTAL_Z", "ND"), "not made from 'ND'"),
        (lambda: unpack(torch.ones(1, 1, 16, 16), (17, 3), "FRACTAL_NZ"), r"has the shape \[1, 2, 16, 16\]"),
        (lambda: layouts.stored_shape((-1, 3), "float16", "FRACTAL_NZ"), "negative size"),
        (lambda: layouts.c0("string"), "do not hold 'string'"),
    ],
)
def test_refusals(act, words):
    with pytest.raises(MeshwrightError, match=words):
        act()


def test_the_default_mode_follows_the_chip():
    private = {name for name in BUILT_IN if weights_are_nz(name)}
    assert private == {"ascend-910a", "ascend-910b-gen1", "ascend-310p3"}
    assert not weights_are_nz("Ascend910")
    assert all(soc_name(name) for name in BUILT_IN if name.startswith("ascend"))
    names = ("ascend-910b-gen1", "ascend-910b4-1", "ascend-910-9391", "ascend910prob")
    assert [(soc_name(name), soc_family(soc_name(name))) for name in names] == [
        ("Ascend910B", "ascend910"),
        ("Ascend910B4-1", "ascend910b"),
        ("Ascend910_9391", "ascend910_93"),
        ("Ascend910ProB", "ascend910"),
    ]


def test_the_option_beats_the_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("MS_FORMAT_MODE", "0")
    assert weights_are_nz("ascend-910b3") and not weights_are_nz("ascend-910b3", "plain")
    assert not weights_are_nz("h100")
    monkeypatch.setenv("MS_FORMAT_MODE", "1")
    assert not weights_are_nz("ascend-310p3") and weights_are_nz("ascend-310p3", "private")
    monkeypatch.setenv("MS_FORMAT_MODE", "nz")
    with pytest.raises(MeshwrightError, match="MS_FORMAT_MODE=nz is not a format mode"):
        weights_are_nz("ascend-310p3")
    with pytest.raises(MeshwrightError, match="'nz' is not a format mode"):
        weights_are_nz("h100", "nz")
