"""Run as a child process: print the SoC's name and each NPU's memory, as JSON.

A process that has initialised AscendCL can no longer start torch_npu, so no worker may do this itself.
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

from meshwright.devices.ascend.acl import Acl, AclError
from meshwright.errors import DeviceError

_OPENING_SECONDS = 3


def _total_bytes(acl: Acl, device: int, may_open: bool) -> int | None:
    total = None
    with contextlib.suppress(AclError):
        total = acl.total_memory(device)
    if total is None and may_open:
        with contextlib.suppress(AclError), acl.opened(device):
            total = acl.memory()[1]
    return total or None


def _main(library: str) -> None:
    os.environ["ASCEND_LOG_DEVICE_FLUSH_TIMEOUT"] = "0"  # or finalising waits for the device's logs
    acl = Acl.load(Path(library))
    acl.initialise()
    count, soc = acl.device_count(), acl.soc_name()
    # Older toolkits tell the memory only of an open device, and opening one can take seconds.
    deadline = time.monotonic() + _OPENING_SECONDS
    sizes = [_total_bytes(acl, device, time.monotonic() < deadline) for device in range(count)]
    with contextlib.suppress(AclError):
        acl.finalise()
    print("\n" + json.dumps({"soc": soc, "memory_bytes": sizes}), flush=True)
    os._exit(0)  # so that no exit handler of the runtime logs after the answer


if __name__ == "__main__":
    try:
        _main(sys.argv[1])
    except DeviceError as error:
        sys.exit(" ".join(str(error).split()))  # the parent quotes one line
