"""Graph capture. A recording keeps addresses, shapes and the host's scalars as they were."""

import itertools
import threading
import warnings
import weakref

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.accelerator.standin import timeline
from tests.accelerator.standin.counts import note
from tests.accelerator.standin.memory import TYPE, mapped, on_host, poison, shim, unobserved

_numbers = itertools.count(1)
_recordings = weakref.WeakSet()


def graph_pool_handle():
    return (0, next(_numbers))


class Recording:
    def __init__(self, pool, mode):
        self.pool, self.number, self.is_open, self.failure = pool, next(_numbers), True, None
        self.stream, self.unjoined = shim.current_stream(), set()
        self._mode, self._thread = mode, threading.get_ident()
        self.steps = []
        self._own = {}
        self._borrowed = []

    def binds_this_thread(self):
        return self._mode == "global" or (self._mode != "relaxed" and self._thread == threading.get_ident())

    def order(self, first, second):
        """Stream `second` waits for `first`, and so is captured too."""
        timeline.capturing[second] = self
        if first != second:
            self.unjoined.discard(first)

    def allocated(self, tensor):
        """Memory from the graph's pool lasts as long as the graph."""
        self._own[tensor.untyped_storage()._cdata] = on_host(tensor)

    def add(self, name, action, arguments, made=(), live=None):
        """A replay calls `action(*arguments)` on the host. Of CPU tensors, only `live` is read anew."""
        for each in made:
            self.allocated(each)
        aliases = {}

        def frozen(tensor):
            if tensor.is_cpu:
                return on_host(tensor) if tensor is live else tensor.clone()
            storage = tensor.untyped_storage()
            if storage._cdata not in self._own and storage.nbytes():
                self._borrowed.append((StorageWeakRef(storage), storage.data_ptr(), name, tensor.shape))
            return aliases.setdefault(id(tensor), on_host(tensor, keeps_alive=False))

        self.steps.append((name, action, mapped(frozen, arguments)))
        if (stream := shim.current_stream()) != self.stream:
            self.unjoined.add(stream)
        note("captured", name)

    def replay(self):
        for reference, address, name, shape in self._borrowed:
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage is None or storage.data_ptr() != address:
                raise RuntimeError(
                    f"The graph's {name} uses a tensor of shape {tuple(shape)} that was freed after the "
                    "capture. A real device would use whatever is at its address now."
                )
        timeline.enqueue("launches", "graph:replay")
        note("replayed", *(name for name, _, _ in self.steps if name))
        # A later capture in the same pool may have been given the memory of this one's temporaries.
        for other in list(_recordings):
            if other.pool == self.pool and other.number > self.number:
                for each in other._own.values():
                    poison(each)
        for _, action, arguments in self.steps:
            action(*arguments)


class Graph:
    def __init__(self, keep_graph=False):
        self._recording = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if self._recording:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if not shim.current_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        timeline.refuse_in_capture("capture_begin")
        self._recording = Recording(pool or graph_pool_handle(), capture_error_mode)
        timeline.capturing[self._recording.stream] = self._recording

    def capture_end(self):
        recording = self._recording
        if not (recording and recording.is_open) or recording.stream != shim.current_stream():
            raise RuntimeError("Capture must end on the same stream it began on.")
        recording.is_open = False
        for stream in [stream for stream, each in timeline.capturing.items() if each is recording]:
            del timeline.capturing[stream]
        if recording.failure or recording.unjoined:
            self._recording = None
            raise RuntimeError(
                f"CUDA error: operation failed due to a previous error during capture ({recording.failure})"
                if recording.failure
                else "CUDA error: capturing stream has unjoined work"
            )
        if not recording.steps:
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)
        _recordings.add(recording)

    def _captured(self, method):
        if not self._recording or self._recording.is_open:
            raise RuntimeError(f"Called CUDAGraph::{method} without a preceding successful capture.")
        return self._recording

    def replay(self):
        timeline.refuse_in_capture("replay")
        with unobserved():
            self._captured("replay").replay()

    def pool(self):
        return self._captured("pool").pool

    def reset(self):
        self._recording = None


class graph:
    default_capture_stream = None

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self._module = getattr(torch, TYPE)
        graph.default_capture_stream = graph.default_capture_stream or self._module.Stream()
        self._graph, self._pool, self._mode = cuda_graph, pool, capture_error_mode
        self._on_stream = self._module.stream(stream or graph.default_capture_stream)

    def __enter__(self):
        self._module.synchronize()
        self._on_stream.__enter__()
        self._graph.capture_begin(self._pool, capture_error_mode=self._mode)

    def __exit__(self, *error):
        # As in torch, a capture that fails here leaves its stream current.
        self._graph.capture_end()
        self._on_stream.__exit__(*error)
