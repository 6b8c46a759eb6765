"""Each instruction of the C interpreter against torch's, over random shapes, strides and special values."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from meshwright.backends import paged_attention
from meshwright.backends.cpu.abi import FLOATS
from meshwright.backends.cpu.instructions import OPERATORS
from meshwright.backends.cpu.interpreter import Interpreter
from meshwright.backends.cpu.library import has_kernels_for
from meshwright.backends.cpu.quantized import NativePacked
from meshwright.lowering.codegen import generate
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Constant, Items, Op, Value, name_of
from tests.backends.packed_weights import ENCODINGS, weight_of

SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-30, -88.0, 200.0])


class Draws(random.Random):
    def __init__(self, seed, dtype):
        super().__init__(seed)
        self.dtype = dtype
        torch.manual_seed(seed)

    def shape(self, ndim=None):
        ndim = ndim or self.randint(1, 4)
        return [*(self.randint(1, 3) for _ in range(ndim - 1)), self.size()]

    def size(self):
        return self.choice([1, 2, 7, 16, 33, 100, 300])

    def tensor(self, *shape, special=False):
        """Dense, transposed, or with gaps."""
        shape, kind = shape or self.shape(), self.choice(["dense", "dense", "transposed", "gaps"])
        values = torch.randn(shape)
        if special:
            values = torch.where(torch.rand(shape) < 0.1, SPECIAL[torch.randint(len(SPECIAL), shape)], values)
        values = values.to(self.dtype)
        if kind == "transposed" and len(shape) > 1:
            return values.mT.contiguous().mT
        return values.repeat_interleave(2, -1)[..., 1::2] if kind == "gaps" else values

    def broadcast(self, shape):
        return [self.choice([1, size, size]) for size in shape[self.randrange(len(shape)) :]]


def unary(draw):
    return {"self": draw.tensor(special=True)}


def binary(draw):
    shape = draw.shape()
    tensors = [draw.tensor(*each, special=True) for each in draw.sample([shape, draw.broadcast(shape)], 2)]
    return {"self": tensors[0], "other": draw.choice([tensors[1], tensors[1], 3, 0.7071])}


def ids(draw):
    found = torch.randint(9, draw.shape(draw.randint(1, 3))).to(draw.choice([torch.int32, torch.int64]))
    return found.transpose(0, -1)


def rotation(draw):
    shape = [*draw.shape(4)[:3], 2 * draw.size()]
    angles = [*draw.broadcast(shape[:3]), shape[3]]
    return {"x": draw.tensor(*shape), "cos": draw.tensor(*angles), "sin": draw.tensor(*angles)}


def along_a_dim(make):
    def case(draw):
        x = draw.tensor()
        dim = draw.randrange(-x.ndim, x.ndim)
        return make(draw, x, dim, x.shape[dim], draw.randrange(x.shape[dim]))

    return case


def norm(draw, *parts):
    x = draw.tensor() + draw.choice([0, 3])
    given = {name: draw.choice([None, draw.tensor(x.shape[-1])]) for name in parts}
    return {"input": x, "normalized_shape": x.shape[-1:], **given, "eps": 1e-3}


def product(rows, matrix, bias=None, ndim=None):
    def case(draw):
        x, n = draw.tensor(*draw.shape(ndim)), draw.size()
        shape = (n, x.shape[-1]) if matrix == "weight" else (x.shape[-1], n)
        args = {rows: x, matrix: draw.tensor(*shape)}
        return args | ({bias: draw.tensor(n)} if bias and (bias == "self" or draw.random() < 0.5) else {})

    return case


def attention(draw):
    batch, heads, group, length, depth = *draw.shape(4)[:3], draw.size(), draw.size()
    places = draw.choice([1, 1, 3, 50])
    shape = [
        *draw.broadcast([batch, heads * group]),
        draw.choice([1, places]),
        draw.choice([1, length, length]),
    ]
    masks = [
        None,
        torch.rand(shape) < 0.6,
        draw.tensor(*shape).masked_fill(torch.rand(shape) < 0.4, -torch.inf),
    ]
    mask = draw.choice(masks)
    return {
        "query": draw.tensor(batch, heads * group, places, depth),
        "key": draw.tensor(batch, heads, length, depth),
        "value": draw.tensor(batch, heads, length, draw.choice([depth, 5])),
        "attn_mask": mask,
        "is_causal": mask is None and draw.random() < 0.7,
        "scale": draw.choice([None, 0.1]),
        "enable_gqa": True,
    }


def paged(draw):
    """Three requests, each with its last few tokens, or one token of each."""
    size, heads, depth, is_packed = (
        draw.choice([1, 5, 16]),
        draw.randint(1, 2),
        draw.size(),
        draw.random() < 0.6,
    )
    group, columns, ints = draw.choice([1, 3, 7]), 6, draw.choice([torch.int32, torch.int64])
    table = torch.randperm(3 * columns).view(3, columns)
    ends = [draw.randint(1, columns * size) for _ in range(3)]
    spans = [torch.arange(draw.randrange(end) if is_packed else end - 1, end) for end in ends]
    positions = torch.cat(spans)
    requests = torch.arange(3).repeat_interleave(torch.tensor(list(map(len, spans))))
    tokens, value_depth = len(positions), draw.choice([depth, 5])
    return {
        "query": draw.tensor(tokens, heads * group, depth),
        "key": draw.tensor(tokens, heads, depth),
        "value": draw.tensor(tokens, heads, value_depth),
        "key_pages": draw.tensor(3 * columns, size, heads, depth).contiguous(),
        "value_pages": draw.tensor(3 * columns, size, heads, value_depth).contiguous(),
        "page_table": table.to(ints),
        "slots": (table[requests, positions // size] * size + positions % size).to(ints),
        "starts": (positions - draw.choice([0, 3, 1000])).clamp(0).to(ints),
        "positions": positions.to(ints),
        "requests": requests.to(ints) if is_packed else None,
        "sinks": draw.choice([None, draw.tensor(heads * group)]),
        "scale": depth**-0.5,
        "softcap": draw.choice([None, 2.0]),
    }


def packed(draws):
    readable = [each for each in ENCODINGS.values() if has_kernels_for([name_of(each.scale_dtype)])]
    encoding, shape = draws.choice(readable), (draws.size(), draws.size())
    return weight_of(encoding, shape, draws.dtype, "cpu").packed.as_kind(NativePacked)


def quantized_linear(draws):
    """Of few rows, since more may be rounded; test_quantized.py has those."""
    weight = packed(draws)
    return {
        "x": draws.tensor(2, draws.randint(1, 2), weight.columns),
        "weight": weight,
        "bias": draws.tensor(weight.rows),
    }


def quantized_lookup(draws):
    weight = packed(draws)
    ids = torch.randint(weight.rows + 5, (2, 3))
    return {"ids": ids, "weight": weight, "dtype": draws.dtype, "start": 2, "rows": weight.rows + 5}


CASES = {
    **dict.fromkeys(["alias", "clone", "contiguous", "neg", "relu", "silu", "sigmoid", "tanh"], unary),
    **dict.fromkeys(["sin", "cos"], unary),
    **dict.fromkeys(["add", "sub", "mul", "div"], binary),
    "gelu": lambda d: {"self": d.tensor() * 4, "approximate": d.choice(["none", "tanh"])},
    "pow": lambda d: {**unary(d), "exponent": d.choice([2, 3.0])},
    "to": lambda d: {**unary(d), "dtype": d.choice(FLOATS if d.dtype == torch.float16 else FLOATS[:2])},
    "addcmul": lambda d: {"self": d.tensor(2, 9), "tensor1": d.tensor(3, 1, 9), "tensor2": d.tensor(2, 1)},
    "reshape": lambda d: {"self": d.tensor(2, 3, 4), "shape": d.choice([[24], [4, 6], [1, 2, 1, 12]])},
    "permute": lambda d: {"self": d.tensor(2, 3, 4), "dims": d.sample([0, -2, 2], 3)},
    "expand": lambda d: {"self": d.tensor(*d.broadcast([2, 3, 4])), "size": [2, 2, 3, 4]},
    "narrow": along_a_dim(lambda d, x, dim, n, i: {"self": x, "dim": dim, "start": i - n, "length": n - i}),
    "slice": along_a_dim(
        lambda d, x, dim, n, i: {
            "self": x,
            "dim": dim,
            "start": i - n,
            "end": 2**63 - 1,
            "step": d.randint(1, 3),
        }
    ),
    "split_with_sizes": lambda d: {
        "self": d.tensor(2, 9, 3),
        "split_sizes": d.sample([1, 3, 5], 3),
        "dim": -2,
    },
    "cat": along_a_dim(lambda d, x, dim, n, i: {"tensors": [x, x.narrow(dim, i, n - i).float()], "dim": dim}),
    "roll": along_a_dim(lambda d, x, dim, n, i: {"self": x, "shifts": [d.randint(-9, 9)], "dims": [dim]}),
    "append": along_a_dim(lambda d, x, dim, n, i: {"old": x, "new": -x.narrow(dim, i, n - i), "dim": dim}),
    "narrowed": lambda d: {"self": d.tensor().float(), "dtype": d.dtype},
    "rotate": rotation,
    "embedding": lambda d: {"weight": d.tensor(9, d.size()), "indices": ids(d)},
    "lookup": lambda d: {"table": d.tensor(4, d.size()), "ids": ids(d), "start": 3, "rows": 9, "padding": -1},
    "paged_attention": paged,
    "layer_norm": lambda d: norm(d, "weight", "bias"),
    "rms_norm": lambda d: norm(d, "weight"),
    "linear": product("input", "weight", "bias"),
    "addmm": product("mat1", "mat2", "self", ndim=2),
    "mm": product("self", "mat2", ndim=2),
    "matmul": product("self", "other"),
    "scaled_dot_product_attention": attention,
    "quantized_linear": quantized_linear,
    "quantized_lookup": quantized_lookup,
}
TARGETS = sorted(OPERATORS.keys() - {"group.all_reduce"})  # which needs processes


def both_ways(target, given, dtype=None):
    """What torch gives, in `dtype` if one is given, and a function that interprets the operator."""
    tensors = {}

    def argument(each):
        if isinstance(each, torch.Tensor):
            value = Value(f"x{len(tensors)}", tuple(each.shape), name_of(each.dtype))
            tensors[value] = each
            return value
        if isinstance(each, list | tuple):
            return Items(tuple(map(argument, each)))
        return Constant(name_of(each)) if isinstance(each, torch.dtype) else each

    keeps_none = target == paged_attention.TARGET  # its arguments have no defaults
    args = {name: argument(each) for name, each in given.items() if keeps_none or each is not None}
    count = len(given.get("split_sizes", [1]))

    def run(results):
        return RankGraph(tuple(tensors), [Op(target, args, results)], results)

    untyped = run(tuple(Value(f"y{n}", (), "") for n in range(count)))
    program = generate(untyped, (), {}, (), torch.device("cpu"))
    expected = program.run([each.clone() if keeps_none else each for each in tensors.values()], {})
    graph = run(tuple(Value(f"y{n}", tuple(e.shape), name_of(e.dtype)) for n, e in enumerate(expected)))
    assert OPERATORS[target].accepts(graph.ops[0])
    if dtype:
        wide = [each.to(dtype) if each.is_floating_point() else each for each in tensors.values()]
        expected = [exact.to(own.dtype) for exact, own in zip(program.run(wide, {}), expected, strict=True)]
    interpreter = Interpreter(graph, (), ())
    return expected, lambda: interpreter(pytest.fail, list(tensors.values()), ())


@pytest.mark.grid(keep="native|kunpeng.*bfloat16|bfloat16.*kunpeng")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_operator(dtype):
    for target in TARGETS:
        is_arithmetic = OPERATORS[target].effect == "exact" and target != "aten.to.dtype"
        rounds = OPERATORS[target].effect == "rounds" or (is_arithmetic and dtype != torch.float32)
        # One rounding of the true result is what the C interpreter may differ by.
        tolerance = (
            {"rtol": max(torch.finfo(dtype).eps, 1e-5), "atol": 3e-5} if rounds else {"rtol": 0, "atol": 0}
        )
        for seed in range(16):
            given = CASES[target.split(".")[1]](Draws(seed, dtype))
            expected, interpret = both_ways(target, given, torch.float64 if rounds else None)
            for actual in (interpret(), interpret()):
                assert_close(
                    actual, expected, equal_nan=True, **tolerance, msg=f"{target}, seed {seed}: {{}}".format
                )


@pytest.mark.grid(keep="native")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_threads_change_no_bit(is_transposed):
    weight = torch.randn(333, 250).mT.contiguous().mT if is_transposed else torch.randn(333, 250)
    cases = {
        "aten.linear.default": {"input": torch.randn(2, 250), "weight": weight},
        "aten.mm.default": {"self": torch.randn(400, 250), "mat2": weight.T},
        "aten.silu.default": {"self": torch.randn(3, 50, 700)},
        "aten.clone.default": {"self": torch.randn(3, 50, 700).mT},
        "aten.scaled_dot_product_attention.default": {
            name: torch.randn(2, 3, n, 20) for name, n in (("query", 1), ("key", 400), ("value", 400))
        },
    }
    for target, given in cases.items():
        expected, interpret = both_ways(target, given)
        alone, before = interpret(), torch.get_num_threads()
        assert_close(alone, expected, atol=1e-4, rtol=1e-4)
        torch.set_num_threads(3)
        try:
            assert_close(interpret(), alone, atol=0, rtol=0)
        finally:
            torch.set_num_threads(before)


def test_attention_passes_on_a_score_that_is_not_a_number():
    given = {name: torch.ones(1, 2, 1, 4) for name in ("query", "key", "value")}
    given["key"][0, 0] = torch.nan
    (actual,) = both_ways("aten.scaled_dot_product_attention.default", given)[1]()
    assert actual[0, 0].isnan().all()
    assert_close(actual[0, 1], F.scaled_dot_product_attention(*given.values())[0, 1])


@pytest.mark.grid(keep="native")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu"])
def test_functions_keep_their_digits_for_large_and_tiny_numbers(name):
    sizes = torch.logspace(-20, 1.9, 5000)
    expected, interpret = both_ways(
        f"aten.{name}.default", {"self": torch.cat([sizes, -sizes])}, torch.float64
    )
    assert_close(interpret(), expected, rtol=1e-6, atol=0)


@pytest.mark.grid(keep="native")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_angles_of_any_size(name):
    sizes = torch.logspace(-10, 12, 20_000).view(-1, 50)
    expected, interpret = both_ways(
        f"aten.{name}.default", {"self": torch.cat([sizes, -sizes])}, torch.float64
    )
    assert_close(interpret(), expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize("number", [-1, 9])
@pytest.mark.parametrize("target", ["aten.embedding.default", "local.lookup"])
def test_an_id_outside_the_whole_table_fails_as_in_torch(target, number):
    given = CASES[target.split(".")[1]](Draws(0, torch.float32))
    _, interpret = both_ways(target, given)
    list(given.values())[1].fill_(number)
    with pytest.raises(IndexError, match="index out of range in self"):
        interpret()


@pytest.mark.parametrize("name", ["slots", "page_table", "requests"])
@pytest.mark.parametrize("number", [-1, 10_000])
def test_paged_attention_stays_inside_its_pages(name, number):
    cases = (paged(Draws(seed, torch.float32)) for seed in range(9))
    given = next(each for each in cases if each["requests"] is not None)
    _, interpret = both_ways(paged_attention.TARGET, given)
    given[name].fill_(number)
    with pytest.raises(IndexError, match="outside the pages"):
        interpret()
