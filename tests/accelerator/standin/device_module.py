"""What `torch.cuda` and `torch.npu` offer. Each name in `__all__` is set on the guise's module."""

import os
import types

import torch

from tests.accelerator.standin import installation, timeline
from tests.accelerator.standin.graphs import graph, graph_pool_handle
from tests.accelerator.standin.launching import generators as default_generators
from tests.accelerator.standin.memory import TYPE, index_of, shim

_CARDS = installation.visible_cards()
_TOTAL = int(os.environ.get("STANDIN_MEMORY_BYTES", installation.MEMORY_BYTES))


def _device(device=None):
    return torch.device(TYPE, index_of(device))


def is_available():
    return bool(_CARDS)


is_initialized = is_available


def device_count():
    return len(_CARDS)


def current_device():
    return shim.current_device()


def set_device(device):
    torch._C._accelerator_setDeviceIndex(index_of(device))


def _exchange_device(index):
    before = current_device()
    set_device(index)
    return before


_maybe_exchange_device = _exchange_device


class device:
    def __init__(self, device):
        is_cpu = not isinstance(device, int | None) and torch.device(device).type == "cpu"
        self.idx = -1 if is_cpu else index_of(device)

    def __enter__(self):
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *error):
        set_device(self.prev_idx)


def _nothing(*args, **kwargs):
    pass


init = _lazy_init = empty_cache = ipc_collect = _nothing


def _lazy_call(function, **kwargs):
    function()


def _is_in_bad_fork():
    return False


def is_bf16_supported(including_emulation=True):
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_device_name(device=None):
    return installation.NAMES[TYPE]


def get_device_capability(device=None):
    return (9, 0)


def get_device_properties(device=None):
    card = _CARDS[index_of(device)]
    return types.SimpleNamespace(
        name=get_device_name(),
        major=9,
        minor=0,
        total_memory=_TOTAL,
        multi_processor_count=132,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        warp_size=32,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        is_integrated=False,
        shared_memory_per_block_optin=232_448,
        L2_cache_size=50 << 20,
        gcnArchName=get_device_name(),
        uuid=installation.uuid(card).removeprefix("GPU-"),
    )


def can_device_access_peer(device, peer_device):
    return index_of(device) != index_of(peer_device)


def memory_allocated(device=None):
    return shim.used_bytes(index_of(device))


def max_memory_allocated(device=None):
    return shim.peak_bytes(index_of(device))


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device=None):
    shim.reset_peak(index_of(device))


def memory_stats(device=None):
    now = {"current": memory_allocated(device), "peak": max_memory_allocated(device)}
    return {
        f"{kind}_bytes.all.{when}": now[when] for kind in ("allocated", "reserved", "active") for when in now
    }


def mem_get_info(device=None):
    return max(_TOTAL - memory_allocated(device), 0), _TOTAL


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, TYPE, enable_timing=enable_timing)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, _device(device))

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event

    @property
    def cuda_stream(self):
        return self.stream_id


def _stream(like, stream_id):
    return Stream(stream_id=stream_id, device_index=like.device_index, device_type=like.device_type)


def current_stream(device=None):
    found = torch._C._accelerator_getStream(index_of(device))
    return _stream(found, found.stream_id)


def default_stream(device=None):
    return _stream(current_stream(device), 0)


def set_stream(stream):
    if stream is not None:
        torch._C._accelerator_setStream(stream)


class stream:
    def __init__(self, stream):
        self._stream = stream

    def __enter__(self):
        if self._stream is not None:
            self._before = current_stream(self._stream.device), current_stream()
            set_stream(self._stream)

    def __exit__(self, *error):
        if self._stream is not None:
            for each in self._before:
                set_stream(each)


StreamContext = stream


def synchronize(device=None):
    timeline.wait("synchronize")


def is_current_stream_capturing():
    return timeline.recording() is not None


def set_sync_debug_mode(debug_mode):
    modes = ("default", "warn", "error")
    timeline.sync_debug_mode = modes.index(debug_mode) if isinstance(debug_mode, str) else debug_mode


def get_sync_debug_mode():
    return timeline.sync_debug_mode


def _generator(device, use):
    if is_current_stream_capturing():
        raise RuntimeError(f"Cannot call CUDAGeneratorImpl::{use} during CUDA graph capture.")
    return default_generators[index_of(device)]


def manual_seed(seed):
    _generator(None, "set_current_seed").manual_seed(int(seed))


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index, "set_current_seed").manual_seed(int(seed))


def initial_seed():
    return _generator(None, "current_seed").initial_seed()


def get_rng_state(device=TYPE):
    return _generator(device, "current_seed").get_state()


def set_rng_state(new_state, device=TYPE):
    _generator(device, "set_current_seed").set_state(new_state)


def get_rng_state_all():
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states):
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


__all__ = [
    *(name for name, value in list(globals().items()) if getattr(value, "__module__", None) == __name__),
    "default_generators",
    "graph",
    "graph_pool_handle",
]
