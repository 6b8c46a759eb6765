"""Device tensors and their aliases on the host, through the compiled shim."""

import contextlib
import ctypes
import os

import torch

from tests.accelerator.standin.installation import FOLDER, GUISE

TYPE = os.environ[GUISE]
KEY = "CUDA" if TYPE == "cuda" else "PrivateUse1"

shim = ctypes.PyDLL(os.path.join(os.environ[FOLDER], "shim.so"))
shim.point.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_int]
shim.poison_storage.argtypes = shim.wrap_number.argtypes = [ctypes.c_void_p]
shim.current_stream.restype = shim.used_bytes.restype = shim.peak_bytes.restype = ctypes.c_int64

_ABOVE_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.Python)
for _name in (
    "PythonTLSSnapshot",
    "AutocastCPU",
    "AutogradFunctionality",
    "AutogradOther",
    "ADInplaceOrView",
):
    _ABOVE_KERNELS |= torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_name))


@contextlib.contextmanager
def unobserved():
    """No mode, autocast or autograd sees what a kernel does inside."""
    with torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), torch._C.DisableTorchFunction():
        yield


def _alias(tensor, index, keeps_alive=True):
    blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
    shim.point(blank._cdata, tensor._cdata, index, keeps_alive)
    return blank


def on_host(tensor, keeps_alive=True):
    """The same memory as a CPU tensor. Call it, and use the result, inside `unobserved`."""
    return _alias(tensor, -1, keeps_alive)


def on_device(tensor, index):
    return _alias(tensor, index)


def poison(tensor):
    """Fills its whole storage with NaN or -1, as memory that nothing has written yet."""
    shim.poison_storage(tensor._cdata)
    return tensor


def wrapped(number):
    """The tensor that torch makes of a Python number, which gives way in type promotion."""
    wide = {float: torch.float64, complex: torch.complex128}.get(type(number))
    tensor = torch.tensor(number, dtype=wide, device="cpu")
    shim.wrap_number(tensor._cdata)
    return tensor


def index_of(device=None):
    if device is not None and not isinstance(device, int):
        device = torch.device(device)
        if device.type != TYPE:
            raise ValueError(f"Expected a {TYPE} device, but got: {device}")
        device = device.index
    return shim.current_device() if device is None or device < 0 else device


def mapped(function, value):
    """`value`, with `function` applied to each tensor in its lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [mapped(function, each) for each in value]
    if type(value) is dict:
        return {name: mapped(function, each) for name, each in value.items()}
    if isinstance(value, tuple) and not isinstance(value, torch.Size) and not hasattr(value, "_fields"):
        return tuple(mapped(function, each) for each in value)
    return value


def tensors_in(value):
    found = []
    mapped(found.append, value)
    return found
