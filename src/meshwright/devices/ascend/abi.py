"""AscendCL's C interface: where the library is, and the types of its functions."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from meshwright.devices import host
from meshwright.devices.ascend.messages import LIBRARIES

_INSTALLS = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")

Callback = ctypes.CFUNCTYPE(None, c_void_p)

ALREADY_INITIALISED = 100002
ALREADY_FINALISED = 100037
NO_REPORT = (507012, 100036)
STREAM_TIMEOUT = 507046

HBM = 1  # aclrtMemAttr; a chip without HBM answers with its DDR
TOTAL_MEMORY = 301  # aclrtDevAttr
HUGE_PAGES_FIRST = 0  # aclrtMemMallocPolicy
BLOCKING = 1  # aclrtCallbackBlockType: later work on the stream waits for the callback


class CopyKind(IntEnum):
    HOST_TO_HOST = 0
    HOST_TO_DEVICE = 1
    DEVICE_TO_HOST = 2
    DEVICE_TO_DEVICE = 3


_HANDLE = c_void_p
_COPY = (c_void_p, c_size_t, c_void_p, c_size_t, c_int)
# Each returns an aclError. Without these, ctypes would pass pointers and sizes as 32 bits.
PARAMETERS: dict[str, tuple[Any, ...]] = {
    "aclInit": (c_char_p,),
    "aclFinalize": (),
    "aclrtGetDeviceCount": (POINTER(c_uint32),),
    "aclrtSetDevice": (c_int32,),
    "aclrtResetDevice": (c_int32,),
    "aclrtGetDevice": (POINTER(c_int32),),
    "aclrtGetDeviceInfo": (c_uint32, c_int, POINTER(c_int64)),
    "aclrtGetCurrentContext": (POINTER(_HANDLE),),
    "aclrtSetCurrentContext": (_HANDLE,),
    "aclrtGetMemInfo": (c_int, POINTER(c_size_t), POINTER(c_size_t)),
    "aclrtMalloc": (POINTER(c_void_p), c_size_t, c_int),
    "aclrtFree": (c_void_p,),
    "aclrtMallocHost": (POINTER(c_void_p), c_size_t),
    "aclrtFreeHost": (c_void_p,),
    "aclrtMemcpy": _COPY,
    "aclrtMemcpyAsync": (*_COPY, _HANDLE),
    "aclrtCreateStream": (POINTER(_HANDLE),),
    "aclrtDestroyStream": (_HANDLE,),
    "aclrtSynchronizeStream": (_HANDLE,),
    "aclrtSynchronizeStreamWithTimeout": (_HANDLE, c_int32),
    "aclrtStreamWaitEvent": (_HANDLE, _HANDLE),
    "aclrtCreateEvent": (POINTER(_HANDLE),),
    "aclrtDestroyEvent": (_HANDLE,),
    "aclrtRecordEvent": (_HANDLE, _HANDLE),
    "aclrtSynchronizeEvent": (_HANDLE,),
    "aclrtQueryEventStatus": (_HANDLE, POINTER(c_int)),
    "aclrtEventElapsedTime": (POINTER(c_float), _HANDLE, _HANDLE),
    "aclrtSubscribeReport": (c_uint64, _HANDLE),
    "aclrtUnSubscribeReport": (c_uint64, _HANDLE),
    "aclrtLaunchCallback": (Callback, c_void_p, c_int, _HANDLE),
    "aclrtProcessReport": (c_int32,),
}


def library_folders() -> list[Path]:
    """The toolkit that `set_env.sh` chose, the library path, then the default places."""
    home = os.environ.get("ASCEND_HOME_PATH")
    folders = [Path(home, "lib64")] if home else []
    folders += [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    return folders + [host.system_path(f"{root}/lib64") for root in _INSTALLS]


def find_library() -> Path | None:
    paths = (folder / name for folder in library_folders() for name in LIBRARIES)
    return next((path for path in paths if os.path.isfile(path)), None)
