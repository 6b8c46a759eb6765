"""A worker on Ascend, in which the script plays torch_npu: it loads the stand-in AscendCL and starts it."""

import subprocess
import sys

import pytest

from tests.launch.helpers import summary

START = """\
import ctypes, os
library = ctypes.CDLL(os.environ["LIBRARY"])
library.aclInit(None)
library.aclrtSetDevice(0)
"""
LEAVE = 'library.standin_leave_message(b"EL0004: [PID: 7] Failed to allocate memory.")\n'


@pytest.fixture(autouse=True)
def ascend(machine):
    machine.set(LIBRARY=machine.library("libascendcl.so", "ascendcl.c"))


def test_any_exception_gets_canns_pending_message_and_its_remedy(launcher):
    done = launcher.run("-n", 1, launcher.script(START + LEAVE + "raise KeyError('lr')"))
    assert "KeyError: 'lr'\nCANN's pending message:\nEL0004: [PID: 7]" in summary(done.stderr)
    assert done.returncode == 1 and "Remedy: Free the device" in done.stderr.splitlines()[-1]


def test_a_worker_leaves_the_runtime_to_torch_npu_and_repeats_no_old_message(launcher, machine):
    machine.set(ACL_FAULT="stale")
    body = """\
from meshwright.devices.ascend.acl import Acl, AclError
from meshwright.devices.ascend.stream import AscendStream
with AscendStream(Acl.loaded()) as stream:
    try:
        stream.allocate(0, on_host=False)
    except AclError as error:
        stream.callback(lambda code=error.code: print("handled", code))
print("starts and ends", library.standin_count(b"inits"), library.standin_count(b"finalizes"))
raise KeyError('lr')
"""
    done = launcher.run("-n", 1, launcher.script(START + body))
    assert "handled 100000" in done.stdout and "starts and ends 1 0" in done.stdout
    assert done.stderr.endswith("KeyError: 'lr'\n") and "pending" not in done.stderr


@pytest.mark.parametrize(
    ("body", "notes"),
    [
        (START + LEAVE + "raise KeyError('lr')", 1),
        (START + "with AscendStream(Acl.loaded()):\n    " + LEAVE + "    raise KeyError('lr')", 1),
        (START + LEAVE + "library.aclrtResetDevice(0)\nraise KeyError('lr')", 0),
        ("raise KeyError('lr')", 0),
    ],
    ids=["plain", "through a stream", "no device", "no library"],
)
def test_under_another_launcher(body, notes):
    prelude = """\
from meshwright.devices import vendor
from meshwright.devices.ascend.stream import Acl, AscendStream
vendor("ascend").in_worker()
"""
    done = subprocess.run([sys.executable, "-c", prelude + body], capture_output=True, text=True)
    assert "KeyError: 'lr'" in done.stderr
    assert done.stderr.count("CANN's pending message:\nEL0004") == notes
