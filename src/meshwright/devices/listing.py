"""Look at the machine: detect each vendor's devices, then apply its masks."""

import logging
import os
from dataclasses import dataclass

from meshwright.devices import registry
from meshwright.devices.masks import Hidden, apply_masks
from meshwright.devices.model import Device
from meshwright.devices.probe import Probe
from meshwright.devices.vendors import Vendor


@dataclass(frozen=True)
class Listing:
    """What was found of one vendor."""

    vendor: Vendor
    visible: list[Device]
    hidden: list[Hidden]
    problems: list[str]
    """Masks that cannot be meant as written, each with what to write instead."""
    warnings: list[str]
    """Tools that failed or hung, and other doubts."""


def _look(vendor: Vendor) -> Listing:
    probe = Probe(unset=[variable for mask in vendor.masks for variable in mask.variables])
    try:
        devices = vendor.detect(probe)
    except Exception as error:  # one vendor's fault must not hide the others' devices
        probe.warn(f"Detecting {vendor.kind} devices failed: {type(error).__name__}: {error}")
        devices = []
    return Listing(vendor, *apply_masks(vendor.masks, devices, os.environ), probe.warnings)


def survey(kind: str | None = None) -> list[Listing]:
    """A listing for each vendor that has devices or warnings, the CPU last; or for the one `kind`."""
    if kind is not None:
        return [_look(registry.vendor(kind))]
    listings: list[Listing] = []
    for vendor in registry.all_vendors():
        # PADDLE_XCCL_BACKEND=npu on an Ascend host names devices that are listed already.
        found = {listing.vendor.paddle_type for listing in listings if listing.visible or listing.hidden}
        if vendor.paddle_plugin and vendor.kind in found:
            continue
        listing = _look(vendor)
        if listing.visible or listing.hidden or listing.warnings:
            listings.append(listing)
    return listings


def visible_devices() -> list[Device]:
    """The accelerators that this process may use, then the CPU. Warnings go to the `meshwright` logger."""
    listings = survey()
    for listing in listings:
        for message in (*listing.problems, *listing.warnings):
            logging.getLogger("meshwright").warning("%s", message)
    return [device for listing in listings for device in listing.visible]


def supports_bfloat16(device: Device) -> bool:
    return registry.vendor(device.kind).bfloat16(device)


def collective_dtypes(device: Device) -> frozenset[str] | None:
    """The dtypes that the device's collectives can reduce, by names such as `"float32"`. `None` is any."""
    return registry.vendor(device.kind).collective_dtypes(device)
