"""A typed binding to AscendCL. A failed call raises `AclError`.

Only a process that will never use torch_npu may call `initialise`: torch_npu's own `aclInit` would lose its
settings or fail. A worker takes `Acl.loaded()` once torch_npu has started.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Collection, Iterator
from ctypes import byref, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any, NewType

from meshwright.devices.ascend import abi, messages
from meshwright.devices.ascend.codes import Status, acl_codes
from meshwright.errors import DeviceError

Context = NewType("Context", int)
StreamHandle = NewType("StreamHandle", int)
EventHandle = NewType("EventHandle", int)

_UNKNOWN = Status("unknown", "Meshwright does not know this code.")
_SOURCE = "Source the toolkit's set_env.sh"

_lock = threading.Lock()
# Whether our aclInit was the first. By the loader's handle, since bindings of one library share its state.
_initialised: dict[int, bool] = {}


class AclError(DeviceError):
    """A call to AscendCL failed. `message` is CANN's own account of this very call, if it gave one."""

    def __init__(self, call: str, code: int, message: str | None = None) -> None:
        super().__init__(call, code, message)
        self.call, self.code, self.message = call, code, message
        self.name, self.meaning = acl_codes().get(code, _UNKNOWN)

    def __str__(self) -> str:
        headline = f"{self.call} gave error {self.code} ({self.name}): {self.meaning}"
        return f"{headline}\n{self.message}" if self.message else headline


class Acl:
    """Devices, memory, streams and events. The current device belongs to the calling thread."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._functions: dict[str, Any] = {}
        for name, parameters in abi.PARAMETERS.items():
            if hasattr(library, name):
                function = self._functions[name] = getattr(library, name)
                function.argtypes, function.restype = parameters, c_int

    @classmethod
    def load(cls, path: Path | None = None) -> Acl:
        path = path or abi.find_library()
        if path is None:
            raise DeviceError(
                f"libascendcl.so was not found in {', '.join(map(str, abi.library_folders()))}. "
                f"Install CANN. {_SOURCE}."
            )
        try:
            return cls(ctypes.CDLL(str(path.absolute())))
        except OSError as error:
            raise DeviceError(f"{error}. {_SOURCE}.") from None

    @classmethod
    def loaded(cls) -> Acl | None:
        """The library that another package, such as torch_npu, has brought into this process."""
        library = messages.loaded_library()
        return None if library is None else cls(library)

    def _call(self, name: str, *args: object, accept: Collection[int] = ()) -> int:
        if name not in self._functions:
            raise DeviceError(f"{self._library._name} has no {name}. Install a newer CANN.")
        messages.read_new(self._library)  # unread messages pile up, and would pass for this call's
        code: int = self._functions[name](*args)
        if code:
            message = messages.read_new(self._library)
            if code not in accept:
                raise AclError(name, code, message)
        return code

    def _create(self, name: str, *args: object) -> int:
        handle = c_void_p()
        self._call(name, byref(handle), *args)
        return handle.value or 0

    def initialise(self) -> None:
        """Once for the process, from any thread. After a failure the next call tries again."""
        with _lock:
            if self._library._handle not in _initialised:
                code = self._call("aclInit", None, accept=[abi.ALREADY_INITIALISED])
                _initialised[self._library._handle] = code == 0

    def finalise(self) -> None:
        """`aclFinalize` ends the runtime for everyone, so it is left to whoever started it."""
        with _lock:
            if _initialised.pop(self._library._handle, False):
                self._call("aclFinalize", accept=[abi.ALREADY_FINALISED])

    def soc_name(self) -> str | None:
        function = self._library.aclrtGetSocName
        function.argtypes, function.restype = (), ctypes.c_char_p
        return (function() or b"").decode(errors="replace") or None

    def device_count(self) -> int:
        count = c_uint32()
        self._call("aclrtGetDeviceCount", byref(count))
        return count.value

    def total_memory(self, device: int) -> int | None:
        """Without opening the device, which older toolkits cannot do."""
        if "aclrtGetDeviceInfo" not in self._functions:
            return None
        value = c_int64()
        self._call("aclrtGetDeviceInfo", device, abi.TOTAL_MEMORY, byref(value))
        return value.value or None

    @contextlib.contextmanager
    def opened(self, device: int) -> Iterator[None]:
        """Makes `device` this thread's. The first opening can take seconds."""
        self._call("aclrtSetDevice", device)
        try:
            yield
        except BaseException:
            with contextlib.suppress(AclError):
                self._call("aclrtResetDevice", device)
            raise
        self._call("aclrtResetDevice", device)

    def current_device(self) -> int:
        device = c_int32()
        self._call("aclrtGetDevice", byref(device))
        return device.value

    def current_context(self) -> Context:
        return Context(self._create("aclrtGetCurrentContext"))

    @contextlib.contextmanager
    def within(self, context: Context) -> Iterator[None]:
        """Lets any thread use what was made in `context`. A thread that has its own gets it back."""
        own = c_void_p()
        if self._functions["aclrtGetCurrentContext"](byref(own)) == 0 and own.value == context:
            yield
            return
        self._call("aclrtSetCurrentContext", context)
        try:
            yield
        finally:
            if own.value:
                self._call("aclrtSetCurrentContext", own)

    def memory(self) -> tuple[int, int]:
        """Free and total bytes of the current device."""
        free, total = c_size_t(), c_size_t()
        self._call("aclrtGetMemInfo", abi.HBM, byref(free), byref(total))
        return free.value, total.value

    def allocate(self, nbytes: int) -> Allocation:
        return Allocation(self._create("aclrtMalloc", nbytes, abi.HUGE_PAGES_FIRST), nbytes, is_cpu=False)

    def allocate_host(self, nbytes: int) -> Allocation:
        """Pinned memory, which a stream can copy while the caller goes on."""
        return Allocation(self._create("aclrtMallocHost", nbytes), nbytes, is_cpu=True)

    def free(self, allocation: Allocation) -> None:
        self._call("aclrtFreeHost" if allocation.is_cpu else "aclrtFree", allocation.data_ptr())
        allocation.address = None

    def copy(
        self, to: int, source: int, nbytes: int, kind: abi.CopyKind, stream: StreamHandle | None = None
    ) -> None:
        """At once, or queued on `stream`."""
        if stream is None:
            self._call("aclrtMemcpy", to, nbytes, source, nbytes, kind)
        else:
            self._call("aclrtMemcpyAsync", to, nbytes, source, nbytes, kind, stream)

    def create_stream(self) -> StreamHandle:
        return StreamHandle(self._create("aclrtCreateStream"))

    def destroy_stream(self, stream: StreamHandle) -> None:
        self._call("aclrtDestroyStream", stream)

    def synchronize_stream(self, stream: StreamHandle, timeout_ms: int | None = None) -> bool:
        """Whether it finished in time. A toolkit that cannot limit the wait makes it without a limit."""
        limited = "aclrtSynchronizeStreamWithTimeout"
        if timeout_ms is None or limited not in self._functions:
            return not self._call("aclrtSynchronizeStream", stream)
        return not self._call(limited, stream, timeout_ms, accept=[abi.STREAM_TIMEOUT])

    def create_event(self) -> EventHandle:
        return EventHandle(self._create("aclrtCreateEvent"))

    def destroy_event(self, event: EventHandle) -> None:
        self._call("aclrtDestroyEvent", event)

    def record_event(self, event: EventHandle, stream: StreamHandle) -> None:
        self._call("aclrtRecordEvent", event, stream)

    def wait_for_event(self, stream: StreamHandle, event: EventHandle) -> None:
        self._call("aclrtStreamWaitEvent", stream, event)

    def synchronize_event(self, event: EventHandle) -> None:
        self._call("aclrtSynchronizeEvent", event)

    def event_is_reached(self, event: EventHandle) -> bool:
        status = c_int()
        self._call("aclrtQueryEventStatus", event, byref(status))
        return status.value == 1

    def seconds_between(self, start: EventHandle, end: EventHandle) -> float:
        milliseconds = c_float()
        self._call("aclrtEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def subscribe(self, thread: threading.Thread, stream: StreamHandle) -> None:
        # The runtime compares with pthread_self(), which is `ident`, not `native_id`.
        self._call("aclrtSubscribeReport", thread.ident, stream)

    def unsubscribe(self, thread: threading.Thread, stream: StreamHandle) -> None:
        self._call("aclrtUnSubscribeReport", thread.ident, stream)

    def launch_callback(self, function: Any, argument: int, stream: StreamHandle) -> None:
        """`function` is an `abi.Callback`, which must live until it has run. Later work waits for it."""
        self._call("aclrtLaunchCallback", function, argument, abi.BLOCKING, stream)

    def process_report(self, timeout_ms: int) -> None:
        """Runs the next callback of this thread's streams, if one comes in time."""
        self._call("aclrtProcessReport", timeout_ms, accept=abi.NO_REPORT)


class Allocation:
    """Memory from AscendCL. It describes itself as a tensor does, so a stream can copy either."""

    def __init__(self, address: int, nbytes: int, is_cpu: bool) -> None:
        self.address: int | None = address
        self.nbytes, self.is_cpu = nbytes, is_cpu

    def data_ptr(self) -> int:
        if self.address is None:
            raise DeviceError("This memory has been freed already.")
        return self.address

    def view(self) -> memoryview:
        if not self.is_cpu:
            raise DeviceError("The host cannot read a device's memory. Copy it to host memory first.")
        return memoryview((ctypes.c_ubyte * self.nbytes).from_address(self.data_ptr())).cast("B")
