"""Run as a child process: exercise one NPU through AscendCL alone, which tells CANN's faults from torch's."""

import os
import sys

from meshwright.devices.ascend.abi import CopyKind
from meshwright.devices.ascend.acl import Acl
from meshwright.devices.ascend.stream import AscendStream
from meshwright.doctor.protocol import require, run_and_exit, say
from meshwright.support.units import format_bytes

_BYTES = 1 << 22


def _copy(acl: Acl) -> None:
    data, host, device = os.urandom(_BYTES), acl.allocate_host(_BYTES), acl.allocate(_BYTES)
    host.view()[:] = data
    acl.copy(device.data_ptr(), host.data_ptr(), _BYTES, CopyKind.HOST_TO_DEVICE)
    host.view()[:] = bytes(_BYTES)
    acl.copy(host.data_ptr(), device.data_ptr(), _BYTES, CopyKind.DEVICE_TO_HOST)
    require(host.view().tobytes() == data, "the bytes that came back are not those that were sent")
    acl.free(device)
    acl.free(host)


def _stream(acl: Acl) -> None:
    data, seen = os.urandom(_BYTES), []
    with AscendStream(acl) as stream:
        sent, device, back = (stream.allocate(_BYTES, on_host=on_host) for on_host in (True, False, True))
        sent.view()[:] = data
        stream.copy(device, sent)
        stream.copy(back, device)
        stream.callback(lambda: seen.append(back.view().tobytes()))
        stream.record().synchronize()
        stream.synchronize()
    require(seen == [data], "the callback did not see the bytes that were copied before it")


def _exercise(index: int) -> str:
    os.environ["ASCEND_LOG_DEVICE_FLUSH_TIMEOUT"] = "0"
    say(step="starting AscendCL")
    acl = Acl.load()
    acl.initialise()
    say(step="opening it")
    with acl.opened(index):
        free, total = acl.memory()
        say(step="copying there and back")
        _copy(acl)
        say(step="running a stream with a callback")
        _stream(acl)
        say(step="closing it")
    acl.finalise()
    return f"copies, a stream and a callback; {format_bytes(free)} of {format_bytes(total)} free"


if __name__ == "__main__":
    run_and_exit(lambda: _exercise(int(sys.argv[2])), float(sys.argv[3]))
