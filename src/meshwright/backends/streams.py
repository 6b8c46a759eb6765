"""Streams that copy tensors, for each kind of device."""

from __future__ import annotations

import contextlib
import functools
import importlib
import mmap
import queue
import threading
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from meshwright.devices.ascend.acl import Acl
from meshwright.devices.ascend.stream import AscendStream
from meshwright.devices.stream import Event, Stream, refuse_in_callback
from meshwright.errors import DeviceError

# ACL's NCHW, ND, NCDHW, NC and NCL: the formats whose bytes are in the order of the tensor's elements.
_PLAIN_FORMATS = (0, 2, 30, 35, 47)


class TensorStream(Stream[torch.Tensor]):
    """Copies between contiguous tensors of one shape, each on the host or on the stream's device."""

    converts = False
    """Whether the two may differ in dtype."""
    device: torch.device

    @abstractmethod
    def host_buffer(self, nbytes: int) -> torch.Tensor:
        """Bytes that this stream can copy without holding up the caller. They last until it is closed."""

    def copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        if destination.shape != source.shape or not (self.converts or destination.dtype == source.dtype):
            raise DeviceError(
                f"Cannot copy {source.dtype} {list(source.shape)} into {destination.dtype} "
                f"{list(destination.shape)} on {self.device}. Convert or reshape it first."
            )
        for tensor in (destination, source):
            if not (tensor.is_cpu or tensor.device == self.device):
                raise DeviceError(f"A stream of {self.device} cannot reach a tensor on {tensor.device}.")
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                raise DeviceError("A stream copies only plain, contiguous tensors. Clone this one first.")
        super().copy(destination, source)


class _HostEvent(Event):
    def __init__(self, stream: Stream[Any]) -> None:
        self._stream, self.flag = stream, threading.Event()

    def reached(self) -> bool:
        return self.flag.is_set()

    def block(self) -> None:
        self.flag.wait()

    def synchronize(self) -> None:
        refuse_in_callback()
        self.block()
        self._stream.raise_failure()


class CpuStream(TensorStream):
    """A thread that takes the work in turn. torch lets go of the GIL while it copies."""

    converts = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="meshwright-stream", daemon=True)
        self._thread.start()

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        self._before_use()
        return mapped_bytes(nbytes)

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            try:
                work()
            except Exception as error:
                self._fail(error)
            del work  # or its tensors would live until the next

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        self._work.put(functools.partial(_write, destination, source))

    def _callback(self, function: Callable[[], None]) -> None:
        self._work.put(function)

    def _record(self) -> Event:
        event = _HostEvent(self)
        self._callback(event.flag.set)
        return event

    def _wait(self, event: Event) -> None:
        self._work.put(event.block)

    def _synchronize(self) -> None:
        self._record().block()

    def _close(self) -> None:
        self._work.put(None)
        self._thread.join()


class AcceleratorStream(CpuStream):
    """For CUDA, and any device whose torch module has streams like CUDA's.

    The thread passes each copy on to a stream of the device and waits for it there. CUDA's
    own host functions would need the GIL on a driver's thread, where waiting for it can deadlock.
    """

    converts = False

    def __init__(self, device: torch.device, module: Any) -> None:
        self._module, self._stream = module, module.Stream(device)
        super().__init__(device)

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        self._before_use()
        with contextlib.suppress(RuntimeError):  # without pinning, copies are right but do not overlap
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        return mapped_bytes(nbytes)

    def _copy(self, destination: torch.Tensor, source: torch.Tensor) -> None:
        # The allocator hands out memory that kernels queued on the caller's stream may still be using.
        ready = self._module.current_stream(self.device).record_event()

        def copy() -> None:
            # A new thread's device is 0, and entering a stream would open a context there.
            self._module.set_device(self.device)
            self._stream.wait_event(ready)
            with self._module.stream(self._stream):
                _write(destination, source, non_blocking=True)
            # Until then the tensors must stay alive. The caller is not held up: this is the stream's thread.
            self._stream.synchronize()

        self._work.put(copy)


class NpuStream(TensorStream, AscendStream):
    """An AscendCL stream beside torch_npu's, in the runtime and the context that torch_npu has set up."""

    def __init__(self, device: torch.device, acl: Acl, module: Any, format_of: Callable[[Any], int]) -> None:
        self.device, self._module, self._format_of = device, module, format_of
        with module.device(device):
            module.synchronize(device)  # torch_npu opens a device only when it first needs it
            super().__init__(acl)

    def host_buffer(self, nbytes: int) -> torch.Tensor:
        return torch.frombuffer(self.allocate(nbytes, on_host=True).view(), dtype=torch.uint8)

    def _copy(self, destination: Any, source: Any) -> None:
        for tensor in (destination, source):
            if not tensor.is_cpu and int(self._format_of(tensor)) not in _PLAIN_FORMATS:
                raise DeviceError(
                    f"A stream cannot copy a tensor in Ascend's private format {self._format_of(tensor)}. "
                    "Cast it to ND with torch_npu.npu_format_cast."
                )
        # torch_npu's queued operators may still be using this memory, and they are not on this stream.
        self._module.current_stream(self.device).synchronize()
        super()._copy(destination, source)


def _write(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    with torch.inference_mode():  # the mode is the thread's own, and this one may write any tensor
        destination.copy_(source, non_blocking=non_blocking)


def mapped_bytes(nbytes: int) -> torch.Tensor:
    """From the heap, passing buffers would leave holes between the weights that add up to a tenth of them."""
    return torch.frombuffer(mmap.mmap(-1, nbytes), dtype=torch.uint8)


def open_stream(device: torch.device) -> TensorStream:
    """A new stream, to be closed. On a device whose torch module has no streams, each copy simply blocks."""
    if device.type == "cpu":
        return CpuStream(torch.device("cpu"))
    device = torch.empty(0, device=device).device  # with its index
    module: Any = getattr(torch, device.type, None)
    if device.type == "npu" and (acl := Acl.loaded()):
        return NpuStream(device, acl, module, importlib.import_module("torch_npu").get_npu_format)
    if all(hasattr(module, name) for name in ("Stream", "stream", "current_stream", "set_device")):
        return AcceleratorStream(device, module)
    return CpuStream(device)
