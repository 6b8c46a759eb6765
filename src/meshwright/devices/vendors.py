"""Everything that Meshwright needs to know about a maker of devices."""

from collections.abc import Callable
from dataclasses import dataclass

from meshwright.devices.masks import Mask
from meshwright.devices.model import Device
from meshwright.devices.probe import Probe


@dataclass(frozen=True, kw_only=True)
class Vendor:
    """A built-in vendor, or the target of an entry point in the group `meshwright.vendors`."""

    kind: str
    detect: Callable[[Probe], list[Device]]
    """Every device, whatever the masks say, in the order of the vendor's runtime."""
    torch_type: str
    collectives: str | None
    """The `torch.distributed` backend, or `None` where there is none."""
    torch_module: str | None = None
    """The package that teaches torch this device type."""
    masks: tuple[Mask, ...] = ()
    """Applied in order. Each numbers the devices that the one before it left."""
    bfloat16: Callable[[Device], bool] = lambda device: True
    collective_dtypes: Callable[[Device], frozenset[str] | None] = lambda device: None
    """The names of the dtypes that the collectives can reduce, or `None` for any."""
    in_worker: Callable[[], None] = lambda: None
    """Called in each worker when it joins a job."""
    ray_resource: str | None = None
    paddle_type: str | None = None
    """The middle of `FLAGS_selected_<type>s`."""
    paddle_plugin: bool = False
    """Whether Paddle reaches these devices through its custom-device layer."""
