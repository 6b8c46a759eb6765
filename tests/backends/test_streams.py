"""One contract for every stream. CUDA's and Ascend's run on stand-ins, whose memory is the host's."""

import contextlib
import random
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from meshwright.backends import streams
from meshwright.devices.ascend.acl import AclError
from meshwright.errors import DeviceError, LoadError
from meshwright.weights import staging
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import select
from tests.devices.ascendcl import npu, stand_in
from tests.weights.test_sources import random_selection

__all__ = ["npu", "stand_in"]
CPU = torch.device("cpu")


class Lazy(torch.overrides.TorchFunctionMode):
    """Stands in for a CUDA stream, at its slowest: a copy happens only when somebody waits for it."""

    def __init__(self, device=None):
        super().__init__()
        self.copies, self.awaited = [], []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not torch.Tensor.copy_:
            return function(*args, **kwargs or {})
        assert kwargs == {"non_blocking": True} and self.awaited.pop() == "the caller's work"
        return self.copies.append(args)

    def wait_event(self, event):
        self.awaited.append(event)

    def synchronize(self):
        while self.copies:
            streams._write(*self.copies.pop(0))


MODULE = SimpleNamespace(
    Stream=Lazy,
    stream=lambda stream: stream,
    current_stream=lambda device: SimpleNamespace(record_event=lambda: "the caller's work", synchronize=int),
    set_device=id,
    device=contextlib.nullcontext,
    synchronize=id,
)


def ascend_stream(acl, device=CPU, format_of=lambda tensor: 2):
    return streams.NpuStream(device, acl, MODULE, format_of)


@pytest.fixture(params=["cpu", "cuda", "ascend"])
def new_stream(request):
    threads = threading.active_count()
    if request.param == "ascend":
        library = request.getfixturevalue("npu")
        yield lambda: ascend_stream(library.acl)
        assert library.leaks() == {} and library.count("inits") == 1
    elif request.param == "cuda":
        yield lambda: streams.AcceleratorStream(CPU, MODULE)
    else:
        yield lambda: streams.open_stream(CPU)
    assert threading.active_count() <= threads


def test_copies_and_callbacks_keep_their_order(new_stream):
    source, target, seen = torch.zeros(1), torch.zeros(1), []
    with new_stream() as stream:
        for _ in range(50):
            stream.callback(lambda: source.add_(1))
            stream.copy(target, source)
            stream.callback(lambda: seen.append(int(target)))
    assert seen == list(range(1, 51))


def test_the_caller_goes_on_and_events_tell_how_far_the_stream_is(new_stream):
    gate, target, source = threading.Event(), torch.zeros(4), torch.ones(4)
    with new_stream() as stream:
        stream.callback(gate.wait)
        stream.copy(target, source)
        event, alive = stream.record(), weakref.ref(source)
        del source
        before = event.reached(), target.sum().item(), alive() is not None
        gate.set()
        event.synchronize()
        assert (before, event.reached(), target.sum()) == ((False, 0, True), True, 4)
        stream.synchronize()
        assert alive() is None


@pytest.mark.parametrize("other", ["same kind", "cpu"])
def test_one_stream_waits_for_another(new_stream, other):
    gate, order = threading.Event(), []
    with new_stream() as second, streams.open_stream(CPU) if other == "cpu" else new_stream() as first:
        first.callback(gate.wait)
        first.callback(lambda: order.append("first"))
        second.wait(first.record())
        second.callback(lambda: order.append("second"))
        threading.Timer(0.02, gate.set).start()
    assert order == ["first", "second"]


@pytest.mark.parametrize("how", ["synchronize", "close", "event"])
@pytest.mark.parametrize("error", [ValueError("mine"), SystemExit(3)], ids=repr)
def test_an_exception_in_a_callback_reaches_the_caller_once(new_stream, how, error):
    def fail():
        raise error

    gate, later = threading.Event(), []
    with new_stream() as stream:
        for function in (gate.wait, fail, lambda: 1 / 0, lambda: later.append(1)):
            stream.callback(function)
        finish = stream.record().synchronize if how == "event" else getattr(stream, how)
        gate.set()
        with pytest.raises(type(error)) as caught:
            finish()
    assert (caught.value, later) == (error, [1])


def test_misuse_is_refused(new_stream):
    with new_stream() as stream:
        stream.callback(stream.synchronize)
        with pytest.raises(DeviceError, match="A callback cannot"):
            stream.synchronize()
        with pytest.raises(DeviceError, match="Convert or reshape"):
            stream.copy(torch.zeros(2, 3), torch.zeros(3))
        with pytest.raises(DeviceError, match="contiguous"):
            stream.copy(torch.zeros(2, 3), torch.zeros(3, 2).T)
        with pytest.raises(DeviceError, match="cannot reach a tensor on meta"):
            stream.copy(torch.zeros(2, device="meta"), torch.zeros(2))
    with pytest.raises(DeviceError, match="closed"):
        stream.callback(print)


def test_ascend_never_copies_bytes_that_would_mean_something_else(npu):
    with ascend_stream(npu.acl, torch.device("meta"), format_of=lambda tensor: 29) as stream:
        with pytest.raises(DeviceError, match="Convert"):
            stream.copy(torch.zeros(2, dtype=torch.int32), torch.zeros(2))
        with pytest.raises(DeviceError, match="private format 29"):
            stream.copy(torch.zeros(2, device="meta"), torch.zeros(2))


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright.weights.safetensors_file._BLOCK_BYTES", 64)
    tensor = torch.randn(9, 4, 10).bfloat16()
    save_file({"a": tensor}, tmp_path / "weights")
    return tensor, read_header(tmp_path / "weights")["a"]


def test_loading_shares_one_stream_and_a_few_buffers(new_stream, weights, monkeypatch):
    (tensor, stored), rng, buffers = weights, random.Random(0), []

    def opened(device):
        stream = new_stream()
        real = stream.host_buffer
        stream.host_buffer = lambda nbytes: buffers.append(nbytes) or real(nbytes)
        return stream

    monkeypatch.setattr(staging, "open_stream", opened)
    with staging.kept_open(), torch.inference_mode():
        for dtype in (torch.float32, torch.float16, torch.float64) * 6:
            selection = random_selection(rng, tensor.shape)
            assert_close(
                stored.load(selection, CPU, dtype), select(tensor, selection).to(dtype), atol=0, rtol=0
            )
        joined = torch.stack([stored, stored], dim=1).load({3: [(2, 5)]}, CPU, torch.float32)
    assert_close(joined, torch.stack([tensor, tensor], dim=1)[..., 2:7].float(), atol=0, rtol=0)
    assert 0 < len(buffers) <= staging.BUFFERS and set(buffers) == {64}


def test_reading_runs_ahead_of_copying_but_only_by_the_buffers(new_stream, monkeypatch):
    monkeypatch.setattr(staging, "_STALL_SECONDS", 0.01)
    gate, result, read_while_held = threading.Event(), torch.zeros(40), []

    def read(block):
        read_while_held.append(not gate.is_set())
        block.fill_(len(read_while_held))
        if len(read_while_held) == staging.BUFFERS:
            threading.Timer(0.05, gate.set).start()

    with new_stream() as stream:
        stream.callback(gate.wait)
        staging.Staging(stream, 16).fill(result, torch.float32, read)
    assert read_while_held == [True] * 3 + [False] * 7
    assert result.tolist() == [block for block in range(1, 11) for _ in range(4)]


def test_a_device_that_fails_while_loading_is_an_error_and_not_a_hang(npu, weights, monkeypatch):
    monkeypatch.setattr(staging, "open_stream", lambda device: ascend_stream(npu.acl))
    monkeypatch.setattr(staging, "_STALL_SECONDS", 0.01)
    npu.fault("task=507013")
    with staging.kept_open():
        with pytest.raises(AclError, match="507013"):
            weights[1].load({}, CPU, torch.float32)
        npu.fault("")
        assert_close(weights[1].load({}, CPU, torch.float32), weights[0].float())
    assert npu.leaks() == {}


def test_a_file_that_shrinks_while_loading(weights):
    stored = weights[1]
    stored.path.write_bytes(stored.path.read_bytes()[:-100])
    with pytest.raises(LoadError, match="cut short"):
        stored.load({}, CPU, torch.float32)
