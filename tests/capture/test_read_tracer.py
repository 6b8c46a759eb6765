"""Whatever `forward` can reach is guarded, or else it runs as written. Capture itself changes nothing."""

import array
import builtins
import collections
import contextlib
import contextvars
import dataclasses
import functools
import itertools
import os
import queue
import random
import re
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.errors import ShardingError
from meshwright.planning import planner
from tests.oracle import Net, X, assert_like_one_device, on_splits, thrice, trained

MESH = mw.Mesh(tp=2)


class Settings(dict):
    def __getattr__(self, name):
        if name not in self:
            raise AttributeError(name)
        return self[name]

    __setattr__ = dict.__setitem__


@dataclasses.dataclass(slots=True)
class Slots:
    gain: float = 1.0


def python_module():
    module = types.ModuleType("my_settings")
    module.gain = 1.0
    return module


def thread_local():
    local = threading.local()
    local.gain = 1.0
    return local


def function_with_attribute():
    def function():
        pass

    function.gain = 1.0
    return function


def set_gain(holder, gain):
    holder.gain = gain


def set_first(holder, gain):
    holder[0] = gain


HOLDERS = {
    "dict subclass": (lambda: Settings(gain=1.0), lambda h: h.gain, set_gain),
    "slots": (Slots, lambda h: h.gain, set_gain),
    "python module": (python_module, lambda h: h.gain, set_gain),
    "thread local": (thread_local, lambda h: h.gain, set_gain),
    "function": (function_with_attribute, lambda h: h.gain, set_gain),
    "class": (lambda: type("Own", (), {"gain": 1.0}), lambda h: h.gain, set_gain),
    "context variable": (lambda: contextvars.ContextVar("gain"), lambda h: h.get(1.0), lambda h, v: h.set(v)),
    "array": (lambda: array.array("d", [1.0]), lambda h: h[0], set_first),
    "numpy": (lambda: np.ones(3), lambda h: float(h[0]), set_first),
    "deque": (lambda: collections.deque([1.0]), lambda h: h[0], set_first),
    "chain map": (lambda: collections.ChainMap({0: 1.0}), lambda h: h[0], set_first),
    "large tensor": (lambda: torch.ones(50_000), lambda h: h[7], lambda h, v: h.data[7].fill_(v)),
    "order": (lambda: {1.0: 0, 4.0: 0}, lambda h: next(iter(h)), lambda h, v: h.update({1.0: h.pop(1.0)})),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_setting_is_guarded_wherever_it_is_kept(holder):
    make, read, write = HOLDERS[holder]

    def script(model):
        first = model(X)
        write(model.held, 4.0)
        return first, model(X)

    assert not assert_like_one_device(lambda: Net(lambda s, x: s.both(x) / read(s.held), held=make()), script)


def test_a_setting_that_replaces_an_equal_one_is_guarded_too():
    def script(model):
        results = [model(X)]
        for gain in (1, True, 1.0):
            model.held = {"gain": gain}
            results.append(model(X))
        model.held = {"gain": 1.0}
        model(X)
        model.held["gain"] = 3.0
        return results, model(X)

    def body(self, x):
        return self.both(x) * self.held["gain"] + len(type(self.held["gain"]).__name__)

    assert not assert_like_one_device(lambda: Net(body, held={"gain": 1.0}), script)


PACKAGE = types.ModuleType("my_package")
PACKAGE.settings = python_module()
TARGET = python_module()


def with_default(x, gains=[1.0]):  # noqa: B006
    return x * gains[0]


def from_import(self, x):
    from my_settings import gain

    return self.both(x) * gain


@pytest.mark.parametrize(
    ("body", "change"),
    [
        (lambda s, x: s.both(x) * PACKAGE.settings.gain, lambda p: p.setattr(PACKAGE.settings, "gain", 3.0)),
        (from_import, lambda p: p.setattr(PACKAGE.settings, "gain", 3.0)),
        (lambda s, x: s.both(x) * float(os.getenv("MY_GAIN", "1")), lambda p: p.setenv("MY_GAIN", "3")),
        (lambda s, x: s.both(x) * s.reference().gain, lambda p: p.setattr(TARGET, "gain", 3.0)),
        (lambda s, x: with_default(s.both(x)), lambda p: with_default.__defaults__[0].insert(0, 3.0)),
        (lambda s, x: nn.functional.silu(s.both(x)), lambda p: p.setattr(nn.functional, "silu", torch.cos)),
        (None, lambda p: p.setattr(nn.Linear, "forward", lambda s, x: x @ s.weight.T)),
    ],
    ids=["nested module", "import", "environment", "weak reference", "default", "function", "class"],
)
def test_what_is_outside_the_model_is_guarded(body, change, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_settings", PACKAGE.settings)

    def script(split, original):
        before = split(X)
        assert_close(before, original(X))
        change(monkeypatch)
        assert_close(after := split(X), original(X))
        assert not torch.allclose(before, after) and not mw.plan_of(split).summary().notes

    on_splits(lambda: Net(body, reference=weakref.ref(TARGET)), script, ranks=1)


def test_the_globals_of_an_installed_package_are_guarded(monkeypatch):
    library = types.ModuleType("some_library")
    library.__file__ = "/lib/site-packages/some_library.py"
    exec("OPTIONS = {'gain': 1.0}\ndef scale(x): return x * OPTIONS['gain']", vars(library))
    monkeypatch.setitem(sys.modules, "some_library", library)

    def script(split, original):
        split(X)
        library.OPTIONS["gain"] = 3.0
        assert_close(split(X), original(X))

    on_splits(lambda: Net(lambda s, x: library.scale(s.both(x))), script, ranks=1)


def numbers():
    yield from (1.0, 2.0, 3.0)


def filled_queue():
    waiting = queue.SimpleQueue()
    for each in numbers():
        waiting.put(each)
    return waiting


SOURCES = {
    "cycle": (lambda: itertools.cycle(numbers()), lambda s: next(s.held)),
    "generator": (numbers, lambda s: next(s.held)),
    "in a list": (lambda: [{"own": iter([1.0, 2.0, 3.0])}], lambda s: next(s.held[0]["own"])),
    "by a computed name": (lambda: itertools.count(1), lambda self: next(getattr(self, "HELD".lower()))),
    "python's generator": (lambda: random.Random(3), lambda s: s.held.random()),
    "numpy's generator": (lambda: np.random.default_rng(3), lambda s: float(s.held.random())),
    "bound method": (lambda: np.random.RandomState(3).rand, lambda s: s.held()),
    "torch's generator": (
        lambda: torch.Generator().manual_seed(3),
        lambda s: torch.rand(8, generator=s.held),
    ),
    "queue": (filled_queue, lambda s: s.held.get()),
    "popped list": (lambda: [1.0, 2.0, 3.0], lambda s: s.held.pop()),
    "large array": (lambda: np.zeros(50_000), lambda s: float(np.add(s.held, 1, out=s.held)[0])),
    "small array": (lambda: np.zeros(5), lambda s: float(np.add(s.held, 1, out=s.held)[0])),
}


@pytest.mark.parametrize("source", SOURCES)
def test_state_that_forward_uses_up_is_not_touched_by_capture(source):
    make, draw = SOURCES[source]
    notes = assert_like_one_device(lambda: Net(lambda s, x: s.both(x * draw(s)), held=make()))
    assert "The model runs as written" in notes and "each on its own: up, down" in notes


def test_what_forward_does_not_use_costs_nothing():
    def make():
        return Net(spare=numbers(), lock=threading.Lock(), clock=time.time, seed=3, random=random.Random())

    assert not assert_like_one_device(make)


def test_a_branch_that_is_not_taken_costs_nothing():
    def body(self, x):
        if self.training:
            x = x * np.random.uniform()
        return self.both(x) * random.Random(3).random()

    assert not assert_like_one_device(lambda: Net(body).eval())


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda s, x: s.both(x) * time.time(), "uses `time.time`"),
        (lambda s, x: s.both(x) * random.random(), "uses `random.random`"),
        (lambda s, x: s.both(x) * np.random.rand(), "uses `np.random.rand`"),
        (lambda s, x: s.both(x) * np.random.default_rng().random(), "without a seed"),
        (lambda s, x: s.both(x) * len(open(__file__).read()), "uses `open`"),  # noqa: SIM115
        (lambda s, x: s.both(x) * float(x.numpy().sum()), "cannot run without values"),
        (lambda s, x: s.both(x) if x.sum() > 0 else x, r"x.sum\(\) > 0.* torch.where"),
        (lambda s, x: s.both(x)[x[:, 0] > 0].squeeze(), "whether squeeze drops a dim"),
    ],
)
def test_the_plan_says_why(body, reason):
    states = random.getstate(), np.random.get_state()[1].tolist()
    plan = mw.plan(Net(body), (X,), mesh=MESH, strategy="tensor")
    assert re.search(f"The model runs as written.*test_read_tracer.py:.*{reason}", str(plan))
    assert max(plan.param_bytes) < 0.6 * 4 * 178
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def caught_branch(self, x):
    try:
        gain = 2.0 if x.abs().max() > 0 else 1.0
    except:  # noqa: E722
        gain = 1.0
    return self.both(x) * gain


def caught_numpy(self, x):
    gain = 1.0
    with contextlib.suppress(RuntimeError):
        gain = float(x.numpy().max())
    return self.both(x) * gain


def caught_failure(self, x):
    try:
        return torch.linalg.cholesky(self.both(x)[:, :6])
    except torch.linalg.LinAlgError:
        return self.both(x)


def caught_lookup(self, x):
    try:
        return self.table(torch.tensor([99]))
    except IndexError:
        return self.both(x)


def caught_shapes(self, x):
    try:
        return self.down(x)
    except RuntimeError:
        return self.both(x)


@pytest.mark.parametrize("body", [caught_branch, caught_numpy, caught_failure, caught_lookup, caught_shapes])
def test_the_models_own_except_sees_what_it_sees_on_one_device(body):
    assert "runs as written" in assert_like_one_device(lambda: Net(body, table=nn.Embedding(9, 8)))


def test_an_except_that_has_nothing_to_do_with_tensors_is_captured():
    def body(self, x):
        try:
            gain = self.gains["missing"]
        except KeyError:
            gain = 2.0
        return self.both(x) * gain

    assert not assert_like_one_device(lambda: Net(body, gains={}))


def test_a_model_may_ask_for_an_accelerator_that_is_not_there():
    def body(self, x):
        try:
            torch.mps.synchronize()
            gain = 3.0
        except RuntimeError:
            gain = 2.0
        return self.both(x) * gain

    assert not assert_like_one_device(lambda: Net(body))


def test_a_question_about_alignment_is_captured_and_any_other_use_of_an_address_is_not():
    def aligned(self, x):
        y = self.both(x)
        return y * (2 + y.data_ptr() % 16 + y.flatten()[1:].data_ptr() % 16)

    def compared(self, x):
        return self.both(x) * (2 if x.data_ptr() == (x + 1).data_ptr() else 3)

    assert not assert_like_one_device(lambda: Net(aligned))
    assert "address" in assert_like_one_device(lambda: Net(compared))


def test_capture_leaves_everything_as_it_was():
    scope, seen = {}, []
    exec("gain = 2", scope)
    table = functools.lru_cache(lambda: torch.ones(8))

    def body(self, x):
        self.calls += 1
        self.last = x
        scope["gain"] += 1
        seen.append(x)
        return self.both(x) * table()

    model, names, tracer = Net(body, calls=0), dict(vars(builtins)), sys.gettrace()
    assert "forward changes `self.calls`" in str(mw.plan(model, (X,), mesh=MESH))
    assert (model.calls, hasattr(model, "last"), scope["gain"], seen) == (0, False, 2, [])
    assert vars(builtins) == names and sys.gettrace() is tracer and type(table()) is torch.Tensor


def test_what_another_thread_changes_meanwhile_stays():
    progress, asked, done = [], threading.Event(), threading.Event()

    def work():
        asked.wait()
        progress.append(random.random())
        done.set()

    @torch.library.custom_op("tests::hand_over", mutates_args=())
    def hand_over(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    hand_over.register_fake(lambda x: (asked.set(), done.wait(), torch.empty_like(x))[-1])
    (thread := threading.Thread(target=work)).start()
    model = Net(lambda s, x: torch.ops.tests.hand_over(s.both(x)), log=progress)
    assert not mw.plan(model, (X,), mesh=MESH).summary().notes
    thread.join()
    assert len(progress) == 1


class Marked(nn.Parameter):
    pass


def with_marks():
    model = Net()
    model.up.weight, model.down.weight.gain = Marked(model.up.weight.data), 2.0
    model.down.bias.requires_grad_(False)
    return model


@pytest.mark.grid(every=7)
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    "question",
    [
        lambda s, x: type(x) is torch.Tensor,
        lambda s, x: isinstance(s.down.weight, nn.Parameter) and not isinstance(x, nn.Parameter),
        lambda s, x: isinstance(s.up.weight, Marked),
        lambda s, x: getattr(s.down.weight, "gain", 0),
        lambda s, x: s.down.weight.requires_grad and not s.down.bias.requires_grad,
        lambda s, x: x.requires_grad,
        lambda s, x: x.is_contiguous(),
        lambda s, x: x.stride(0) == 1,
        lambda s, x: x.is_leaf and x.grad_fn is None,
        lambda s, x: isinstance(x.shape[0], int),
        lambda s, x: all(isinstance(each, int) for each in x.shape),
        lambda s, x: np.isscalar(x.numel()),
        lambda s, x: f"{x.shape[0]} {x.shape}" == "6 torch.Size([6, 8])",
        lambda s, x: type(s.down.bias).__name__ == "Parameter",
        lambda s, x: type(s.down.weight) is nn.Parameter,
        lambda s, x: s.up.bias.__class__.__name__ == "Parameter",
        lambda s, x: s.down.weight.new_ones(3).requires_grad,
        lambda s, x: hasattr(x, "label"),
        lambda s, x: torch.is_grad_enabled(),
        lambda s, x: torch.is_inference_mode_enabled(),
    ],
)
def test_a_question_about_a_tensor_gets_the_true_answer(question, train):
    def make():
        model = with_marks()
        model.body = lambda s, x: s.both(x) * (2.0 if question(s, x) else 1.0)
        return model

    def script(model):
        labelled, learning = X.clone(), X.clone().requires_grad_()
        labelled.label = "mine"
        results = [model(x) for x in (X, X.t().contiguous().t(), labelled, learning)]
        with torch.no_grad():
            results += [model(X), model(learning)]
        with torch.inference_mode():
            return [*results, model(X)]

    assert_like_one_device(make, script, train=train)


def test_a_later_call_that_asks_for_the_class_of_a_split_weight_is_refused():
    def body(self, x, asks=False):
        if asks:
            x = x * (type(self.up.weight) is nn.Parameter)
        return self.both(x)

    with pytest.raises(ShardingError, match=r"class of up\.weight"):
        on_splits(lambda: Net(body), lambda split, _: split(X, asks=True))


@pytest.mark.grid(keep="False")
@pytest.mark.parametrize("hooked", [False, True])
def test_an_encoder_pads_with_zeros_where_it_does_on_one_device(hooked):
    x, lengths = torch.randn(3, 5, 8), torch.tensor([[5], [3], [2]])

    def make():
        layer = nn.TransformerEncoderLayer(8, 2, 14, 0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
        encoder.seen = []
        if hooked:
            encoder.norm.register_forward_hook(lambda part, args, output: encoder.seen.append(output))
        return encoder

    def script(model):
        masks = torch.arange(5) >= lengths, torch.arange(5) < 5 - lengths
        with torch.no_grad():
            results = [model(x, src_key_padding_mask=mask) for mask in masks]
        return [*results, model(x, src_key_padding_mask=masks[0])]

    assert bool(assert_like_one_device(make, script, (x,), train=hooked)) == hooked


def seeded(self, x):
    torch.manual_seed(7)
    return self.both(x) + torch.randn(6, 8)


def forked(self, x):
    with torch.random.fork_rng():
        noise = torch.randn(6, 8)
    return self.both(x) + noise + torch.rand(8)


@pytest.mark.parametrize("strategy", ["tensor", "fsdp", "pipeline"])
@pytest.mark.parametrize(
    "body",
    [
        seeded,
        forked,
        lambda s, x: s.down((h := s.up(x)) + torch.randn_like(h)),
        lambda s, x: s.down((h := s.up(x)) + torch.randn_like(h.t().exp()).t()),
        lambda s, x: s.both(x) * torch.bernoulli(s.both(x).sigmoid()) + torch.rand(8),
        lambda s, x: nn.functional.gumbel_softmax(s.both(x[torch.randperm(6)])),
    ],
)
@pytest.mark.filterwarnings("ignore:A step is one micro-batch")
def test_random_operators_other_than_dropout_draw_what_one_device_draws(body, strategy):
    def script(model):
        step = functools.partial(mw.forward_backward, model) if hasattr(model, "_meshwright") else None
        loss = step(X) if step else (own := model(X), own.backward())[0]
        return loss.detach(), trained(model, steps=2), torch.rand(2)

    def make():
        return Net(lambda s, x: body(s, x).square().mean())

    assert_like_one_device(make, script, train=True, strategy=strategy, recompute=strategy == "fsdp")


@pytest.mark.parametrize("body", [seeded, lambda s, x: s.both(x) + torch.randn(8)])
def test_training_leaves_a_rank_the_stream_that_it_seeded_for_its_own_data(body):
    def script(split, _):
        torch.manual_seed(rank := split._meshwright.world.rank)
        return split(X), torch.equal(
            torch.rand(2), torch.rand(2, generator=torch.Generator().manual_seed(rank))
        )

    (first, _), (second, is_own) = on_splits(lambda: Net(body), script, train=True)
    assert torch.equal(first, second) and is_own


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_number_that_keeps_changing_warns_once_and_needs_few_programs(is_argument, monkeypatch):
    captures, capture = [], planner.capture
    monkeypatch.setattr(planner, "capture", lambda *args: (captures.append(1), capture(*args))[1])

    def script(model):
        for step in range(1, 60):
            model.gain = 1.0 if is_argument else 1 / step
            yield model(X, 1 / step if is_argument else 1.0)

    def make():
        return Net(lambda s, x, gain: s.both(x) * gain * s.gain, gain=1.0)

    with pytest.warns(UserWarning, match="keeps changing") as said:
        notes = assert_like_one_device(make, lambda model: list(script(model)), (X, 1.0), ranks=1)
    assert len(said) == 1 and len(captures) <= 17 and "runs as written" in notes


def test_what_a_function_among_the_arguments_holds_counts():
    def script(model):
        heads, options = [nn.Linear(8, 8).requires_grad_(False) for _ in range(2)], {"gain": 1.0}
        results = [model(X, lambda h, head=head: head(h) * options["gain"]) for head in heads]
        options["gain"] = 2.0
        heads[0].weight.mul_(2)
        return results, [model(X, lambda h, head=head: head(h) * options["gain"]) for head in heads]

    assert not assert_like_one_device(lambda: Net(lambda s, x, f: f(s.both(x))), script, (X, torch.tanh))


def test_an_iterator_or_a_generator_among_the_arguments():
    def script(model):
        gains, generator = numbers(), torch.Generator().manual_seed(3)
        return [model(X, gains, generator) for _ in range(3)]

    def make():
        return Net(
            lambda s, x, gains, generator: s.both(x) * next(gains) + torch.rand(8, generator=generator)
        )

    assert_like_one_device(make, script, (X, example := numbers(), torch.Generator()))
    assert next(example) == 1.0


def test_a_deque_among_the_arguments():
    def body(self, history):
        history.append(self.both(sum(history)))
        return history[-1]

    def script(model):
        history = collections.deque([X], maxlen=2)
        return [model(history) for _ in range(3)], list(history)

    assert not assert_like_one_device(lambda: Net(body), script, (collections.deque([X], maxlen=2),))


def test_a_global_hook_counts_while_it_is_registered():
    def script(model):
        first = thrice(model)
        with nn.modules.module.register_module_forward_hook(lambda part, args, output: output * 2):
            second = model(X)
        return first, second, model(X)

    assert_like_one_device(Net, script, ranks=1)


@pytest.mark.parametrize(("package", "is_captured"), [("torch_npu", True), ("my_helpers", False)])
def test_a_vendors_package_for_torch_is_not_taken_for_the_models_code(package, is_captured):
    scope = {"__name__": f"{package}.utils", "handles": itertools.repeat(0)}
    exec("def is_capturing():\n    return bool(next(handles))", scope)
    is_capturing = scope["is_capturing"]
    notes = assert_like_one_device(lambda: Net(lambda self, x: self.both(x) + is_capturing()))
    assert bool(notes) != is_captured
