"""The stand-in AscendCL, loaded into the test's own process."""

import ctypes

import pytest

from meshwright.devices.ascend.acl import Acl
from tests.devices.machine import compiled


class StandIn:
    """A copy of its own for each test. Under another name than the real one's, so nothing mistakes it."""

    def __init__(self, folder, monkeypatch, *flags):
        self.path = folder / "stand-in.so"
        self.path.write_bytes(compiled("ascendcl.c", *flags))
        self.library, self.acl = ctypes.CDLL(self.path), Acl.load(self.path)
        self._monkeypatch = monkeypatch
        monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
        self.fault("")

    def fault(self, faults):
        self._monkeypatch.setenv("ACL_FAULT", faults)

    def count(self, what):
        return self.library.standin_count(what.encode())

    def hold(self, on):
        self.library.standin_hold(on)

    def leaks(self):
        return {what: n for what in ("streams", "events", "blocks") if (n := self.count(what))}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    return StandIn(tmp_path, monkeypatch)


@pytest.fixture
def npu(stand_in):
    """With device 0 open on the test's thread."""
    stand_in.acl.initialise()
    with stand_in.acl.opened(0):
        yield stand_in
