from tests.devices.machine import machine

__all__ = ["machine"]
