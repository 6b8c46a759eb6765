"""What this machine can compute on, and which of it this process may use. Never imports torch."""

from meshwright.devices.host import cpu_budget, host_memory_available
from meshwright.devices.listing import Listing, collective_dtypes, supports_bfloat16, survey, visible_devices
from meshwright.devices.masks import Hidden, Mask
from meshwright.devices.model import Device
from meshwright.devices.probe import Probe
from meshwright.devices.process import set_visible_ids, visible_ids
from meshwright.devices.registry import vendor
from meshwright.devices.vendors import Vendor

__all__ = [
    "Device",
    "Hidden",
    "Listing",
    "Mask",
    "Probe",
    "Vendor",
    "collective_dtypes",
    "cpu_budget",
    "host_memory_available",
    "set_visible_ids",
    "supports_bfloat16",
    "survey",
    "vendor",
    "visible_devices",
    "visible_ids",
]
