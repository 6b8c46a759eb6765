"""What each worker sees of its node's devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from meshwright.devices import Listing
from meshwright.devices.masks import in_numeric_order, named_by
from meshwright.devices.process import mask_in_force


@dataclass(frozen=True)
class DeviceView:
    index: int
    """torch's index of the worker's own device."""
    mask: dict[str, str] = field(default_factory=dict)
    alone: bool = False
    """Whether it sees only its own device, so that its LOCAL_RANK must be 0."""


def needs_uuids(listing: Listing) -> bool:
    """With a GPU in MIG mode, CUDA's numbers need not be the host's."""
    return any(device.slice_of for device in listing.visible) or any(
        hidden.device.unusable for hidden in listing.hidden
    )


def narrowed(
    listing: Listing, labels: Sequence[str], env: Mapping[str, str], *, alone: bool = False
) -> list[DeviceView]:
    """A view for each label, which shows that device and, unless `alone`, those of the other labels."""
    mask, variable = mask_in_force(listing.vendor, env)
    if needs_uuids(listing):
        labels = [
            (found[0].uuid or label) if (found := named_by(label, listing.visible)) else label
            for label in labels
        ]
    # With a MIG slice in view CUDA shows a process one device only.
    if alone or any(device.slice_of for device in listing.visible):
        return [DeviceView(0, {variable: mask.written([label])}, alone=True) for label in labels]
    shown = list(dict.fromkeys(labels))
    shown = shown if mask.order == "kept" else in_numeric_order(shown)
    return [DeviceView(shown.index(label), {variable: mask.written(shown)}) for label in labels]
