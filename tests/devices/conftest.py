from tests.devices.ascendcl import npu, stand_in
from tests.devices.machine import machine

__all__ = ["machine", "npu", "stand_in"]
