"""Whole models in the C interpreter, against the unsplit model."""

import contextlib
import itertools
import signal
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
from meshwright.backends.cpu import interpreter, library
from meshwright.backends.cpu.assembler import Assembler
from meshwright.hf.compat import CACHE
from meshwright.lowering import kv_append
from meshwright.lowering.rank_graph import RankGraph
from meshwright.sharding.op import Op, Value
from tests.backends.cpu import worker
from tests.helpers import on_ranks
from tests.hf import tiny
from tests.oracle import Net, assert_like_one_device

ATTENTION = "aten.scaled_dot_product_attention.default"


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 5))


@pytest.mark.grid(keep="llama")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "phi3", "gemma3_text"])
def test_every_step_of_decoding_is_interpreted(tmp_path, interpreted, model_type):
    expected = tiny.greedy(tiny.save_tiny(tmp_path, model_type, num_hidden_layers=2))
    ((actual, source),) = tiny.on_ranks(1, tmp_path, lambda model: (tiny.greedy(model), mw.program_of(model)))
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert interpreted.count(ATTENTION) >= 3 * 5 * 2  # prompts, steps after the first, layers
    runs = source.split("def body(")
    assert [run.count("attention(") for run in runs if "attention(" in run] == [2]


def test_the_tensors_of_a_grown_cache_can_be_saved(tmp_path):
    keys = kv_append.extended(torch.ones(1, 2, 3, 4), 1, 2).fill_(2)
    torch.save(keys, tmp_path / "keys.pt")
    assert_close(torch.load(tmp_path / "keys.pt", weights_only=True), keys)


@pytest.mark.ends_job
@pytest.mark.parametrize("job", ["3 shm"], indirect=True)
def test_real_ranks_sum_in_the_interpreter(job, tmp_path):
    tiny.save_tiny(tmp_path, "llama", num_hidden_layers=2, num_key_value_heads=2)
    assert job(worker.check_decoding, tmp_path) == ["passed"] * 3


def test_one_bytecode_serves_any_number_of_rows(interpreted, monkeypatch):
    model, counts, assembled = mlp(), [], []
    monkeypatch.setattr(interpreter, "Assembler", lambda: assembled.append(Assembler()) or assembled[-1])

    def work(split):
        for rows in (2, 4, 700, 5, 2):
            interpreted.clear()
            x = torch.randn(rows, 8)
            assert_close(split(x), model(x))
            counts.append(interpreted.count("aten.linear.default"))

    on_ranks(1, model, (torch.ones(2, 8),), work)
    assert (counts, len(assembled)) == ([2] * 5, 1)


def test_views_follow_the_sizes_of_each_call(interpreted):
    def body(net, x):
        y, length = net.both(x), x.shape[1]
        ends = torch.cat([y[:, -2:], y[:, length // 2 :], y[:, : length - 1 : 2], y[:, -100:]], 1)
        return ends.roll(3, 1).transpose(0, 1) * length, y[:, :1].expand_as(y) - y

    model, inputs = (
        Net(body),
        [torch.randn(shape) for shape in ((2, 7, 8), (3, 12, 8), (5, 130, 8), (2, 7, 8))],
    )
    (actual,) = on_ranks(1, model, (inputs[0],), lambda split: list(map(split, inputs)))
    assert_close(actual, list(map(model, inputs)), atol=1e-4, rtol=1e-4)
    assert {"aten.slice.Tensor", "aten.cat.default", "aten.roll.default"} <= set(interpreted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_where_a_run_ends_changes_no_bit(dtype, interpreted):
    """Ranks differ in the operators that come between, and must still agree on what they all compute."""

    def outputs(is_interrupted):
        def body(net, x):
            y = net.both(x)
            other = y.tanh().cumsum(1) if is_interrupted else x + 1
            return net.both(y * 3 + y).tanh(), other

        torch.manual_seed(0)
        model, x = Net(body).to(dtype), torch.randn(9, 8).to(dtype)
        return on_ranks(1, model, (x,), lambda split: (split(x)[0], mw.program_of(split).count("def body")))[
            0
        ]

    (joined, one), (parted, two) = outputs(False), outputs(True)
    assert_close(joined, parted, atol=0, rtol=0)
    assert (one, two) == (1, 2)


def test_a_signal_is_handled_in_the_middle_of_a_long_run():
    weight, *values = (Value(f"x{n}", (768, 768), "float32") for n in range(3000))
    ops = [Op("aten.mm.default", {"self": x, "mat2": weight}, (y,)) for x, y in itertools.pairwise(values)]
    run, given = (
        interpreter.Interpreter(RankGraph(ops[0].inputs, ops, ops[-1].results), (), ()),
        torch.zeros(2, 768, 768).unbind(),
    )
    positions = []

    def interrupt(_, frame):
        if machine := frame.f_locals.get("machine"):
            positions.append(machine.position)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGVTALRM, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(pytest.fail, given, ())
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert positions[0] < len(ops)


def test_a_cast_of_the_models_own_still_rounds(interpreted):
    def body(net, x):
        y = net.both(x)
        return y - y.bfloat16().float()

    model, x = Net(body), torch.randn(3, 8)
    (actual,) = on_ranks(1, model, (x,), lambda split: split(x))
    assert_close(actual, model(x), atol=1e-6, rtol=0)
    assert "aten.to.dtype" in interpreted and actual.abs().max() > 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_tensor_has_one_value_for_torch_and_for_the_interpreter(interpreted, dtype):
    def body(net, x):
        y, z, w = (net.both(x * scale) for scale in (1, 2, 3))
        return y - y.amin(-1, keepdim=True), z - z.T.contiguous().amin(0)[:, None], w - w.detach()

    model, x = Net(body).to(dtype), torch.randn(64, 8).to(dtype)
    for ranks in (1, 2):
        for results in on_ranks(ranks, model, (x,), lambda split: split(x), strategy="tensor"):
            assert all((each.amin(-1) == 0).all() for each in results)
    assert "aten.sub.Tensor" in interpreted


def test_a_returned_view_shares_the_memory_of_its_base(interpreted):
    def body(net, x):
        y = net.both(x).tanh()
        return y, y[:, :3].T

    model, x = Net(body), torch.randn(5, 8)
    ((base, view),) = on_ranks(1, model, (x,), lambda split: split(x))
    assert_close(view, model(x)[1], check_stride=True)
    base.zero_()
    assert interpreted and not view.any()


def test_a_write_in_place_is_seen_by_what_follows_it(interpreted):
    def body(net, x):
        y = net.both(x)
        before = y.tanh()
        y[:, :3] += 5
        return before + net.both(y)

    model, x = Net(body).bfloat16(), torch.randn(3, 8).bfloat16()
    assert_close(on_ranks(1, model, (x,), lambda split: split(x)), [model(x)], atol=0.05, rtol=0.05)
    assert interpreted


@pytest.mark.grid(keep="native")
@pytest.mark.usefixtures("each_processor")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_narrow_logits_are_closer_to_float32_than_those_of_the_plain_model(tmp_path, dtype):
    plain = tiny.save_tiny(tmp_path, "llama", num_hidden_layers=4).to(dtype)
    ids = torch.randint(90, (3, 24), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def logits(model):
        first = model(ids[:, :-1])
        return first.logits.float(), model(ids[:, -1:], **{CACHE: first[CACHE]}).logits.float()

    (ours,), theirs = tiny.on_ranks(1, tmp_path, logits, dtype=dtype), logits(plain)
    for own, other, exact in zip(ours, theirs, logits(plain.float()), strict=True):
        assert (own - exact).norm() <= (other - exact).norm()


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.out = nn.Parameter(torch.randn(8)), nn.Linear(8, 3)

    def forward(self, x):
        x = (x * self.scale)[:, None]
        return self.out(F.scaled_dot_product_attention(x, x, x).sum((1, 2)))


def test_a_query_that_is_also_the_key_may_change_its_length():
    model, inputs = SelfAttention(), [torch.randn(2, length, 8) for length in (7, 5, 3)]
    (actual,) = on_ranks(1, model, (inputs[0],), lambda split: list(map(split, inputs)))
    assert_close(actual, list(map(model, inputs)))


def test_results_are_the_callers_own_and_weights_may_move(interpreted):
    model, x = mlp(), torch.randn(1, 8)

    def work(split):
        results = [split(x), split(-x)]
        for change in (lambda w: w * 2, torch.t, lambda w: w.share_memory_().add_(1)):
            split[0].weight.data = change(split[0].weight.data)
            results.append(split(x))
        return results

    assert_close(on_ranks(1, model, (x,), work)[0], work(mlp()))
    assert interpreted.count("aten.linear.default") == 2 * 5


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_tracers_and_transforms_see_every_operator():
    x, y = torch.randn(2, 2, 8)

    def work(model):
        def call(rows):
            return model(rows)

        call(x)
        return [torch.jit.trace(call, x)(y), make_fx(call)(x)(y), torch.vmap(call)(y[None])]

    assert_close(on_ranks(1, mlp(), (x,), work)[0], work(mlp().requires_grad_(False)))


def test_no_rank_interprets_while_one_counts_operations(interpreted):
    x, counter, first = torch.randn(2, 8), FlopCounterMode(display=False), threading.Lock()

    def work(split):
        with counter if first.acquire(blocking=False) else contextlib.nullcontext():
            return split(x)

    assert_close(on_ranks(2, mlp(), (x,), work), [mlp()(x)] * 2)
    assert counter.get_total_flops() and not interpreted


def test_a_tensor_without_memory_is_left_to_torch():
    zeros = torch._efficientzerotensor(2, 8)
    assert_close(on_ranks(1, mlp(), (torch.ones(2, 8),), lambda split: split(zeros)), [mlp()(zeros)])


def test_a_weight_of_another_shape_is_left_to_torch():
    def work(split):
        split(torch.ones(1, 8))
        split[0].weight.data = split[0].weight.data[:, :4]
        split(torch.ones(1, 8))

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        on_ranks(1, mlp(), (torch.ones(1, 8),), work)


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("MESHWRIGHT_NATIVE", "0", ""),
        ("CC", "no-such-compiler", ""),
        ("CC", "cc --no-such-flag", "no-such-flag"),
    ],
)
def test_without_the_library_torch_does_the_work(monkeypatch, interpreted, name, value, warning):
    monkeypatch.setenv(name, value)
    model, x = mlp(), torch.randn(1, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(on_ranks(2, model, (x,), lambda split: split(x)), [model(x)] * 2)
    said = [str(each.message) for each in caught if "CPU kernels" in str(each.message)]
    assert not interpreted and bool(said) == bool(warning) and all(warning in each for each in said)


def test_the_library_is_compiled_once_and_again_if_it_is_damaged(cache_folder, monkeypatch):
    commands, run = [], library._run
    monkeypatch.setattr(library, "_run", lambda command: (commands.append(command), run(command))[1])

    def compiles():
        commands.clear()
        assert library._library.__wrapped__("cc", False).mw_run
        return any("-o" in command for command in commands)

    assert [compiles(), compiles()] == [True, False]
    (entry,) = (path for path in (cache_folder / "native").iterdir() if not path.suffix)
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiles()


def test_a_size_may_be_undefined_for_the_smallest_batches():
    def body(net, x):
        return net.both(x).view(x.shape[0] // 4, -1).tanh() + 1

    x = torch.randn(8, 8)
    assert_like_one_device(lambda: Net(body), lambda model: model(x), (x,))
