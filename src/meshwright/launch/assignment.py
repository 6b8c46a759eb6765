"""Deal this machine's devices and cores to its workers."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from meshwright.devices import Device, Listing, Vendor, host, survey
from meshwright.devices.masks import named_by
from meshwright.devices.process import hiding_all, mask_in_force
from meshwright.errors import DeviceError
from meshwright.launch.job import Job
from meshwright.launch.visible_devices import DeviceView, narrowed, needs_uuids


@dataclass(frozen=True)
class Assignment:
    vendor: Vendor
    devices: list[Device]
    """One for each worker, with the index that it has for that worker."""
    views: list[DeviceView]


def assign_devices(job: Job, say: Callable[[str], None]) -> Assignment:
    listings = survey(None if job.kind == "cpu" else job.kind)
    if job.kind != "cpu":
        for listing in listings:
            for warning in listing.warnings:
                say(warning)
    listing = _choose_vendor(job, listings)
    if listing.vendor.kind == "cpu":
        if job.devices:
            raise DeviceError(
                f"--devices {','.join(job.devices)} names accelerators, but none is in use.{_why(listings)}"
            )
        # An unmodified script takes an accelerator whenever it sees one.
        blank: dict[str, str] = {}
        for other in listings:
            if other.visible and other.vendor.masks:
                blank |= hiding_all(other.vendor, os.environ)
        count = job.workers or 1
        return Assignment(
            listing.vendor, listing.visible * count, [DeviceView(0, blank, job.virtual_local_rank)] * count
        )
    own = _narrow(job, listing, _choose_devices(job, listing))
    turns = [worker % len(own.devices) for worker in range(job.workers or len(own.devices))]
    return Assignment(own.vendor, [own.devices[turn] for turn in turns], [own.views[turn] for turn in turns])


def _choose_vendor(job: Job, listings: list[Listing]) -> Listing:
    if job.kind is not None:
        chosen = listings[-1]
    else:
        usable = [listing for listing in listings if listing.vendor.collectives or job.framework == "paddle"]
        # Naming a plug-in is the plainest way of saying which devices Paddle is to use.
        named = os.environ.get("PADDLE_XCCL_BACKEND") if job.framework == "paddle" else None
        preferred = [listing for listing in usable if named and listing.vendor.paddle_type == named]
        # A mask that cannot work must stop the job, not send it to the CPU.
        chosen = next(listing for listing in (*preferred, *usable) if listing.visible or listing.problems)
    if chosen.problems:
        raise DeviceError("\n".join(chosen.problems))
    if not chosen.visible:
        raise DeviceError(
            f"No {chosen.vendor.kind} device is visible.{_why([chosen])} See `meshwright devices`."
        )
    return chosen


def _why(listings: Sequence[Listing]) -> str:
    reasons: dict[str, list[str]] = {}
    for listing in listings:
        for hidden in listing.hidden:
            reasons.setdefault(hidden.reason, []).append(hidden.device.label)
    return "".join(f" Hidden: {', '.join(labels)} ({reason})." for reason, labels in reasons.items())


def _choose_devices(job: Job, listing: Listing) -> list[Device]:
    kind, chosen = listing.vendor.kind, listing.visible
    if job.devices:
        chosen = []
        for label in job.devices:
            found = named_by(label.strip(), listing.visible)
            if len(found) != 1:
                labels = ", ".join(device.label for device in listing.visible)
                raise DeviceError(
                    f"--devices: '{label}' does not name one visible {kind} device. "
                    f"Choose from {labels}.{_why([listing])}"
                )
            if found[0] in chosen:
                raise DeviceError(f"--devices names {label} twice. Name each device once.")
            chosen += found
    if job.workers and job.workers > len(chosen) and not job.share_devices:
        have = f"{len(chosen)} {kind} device{' is' if len(chosen) == 1 else 's are'}"
        raise DeviceError(
            f"Asked for {job.workers} workers, but only {have} {'selected' if job.devices else 'visible'}: "
            f"{', '.join(device.label for device in chosen)}.{'' if job.devices else _why([listing])} "
            f"Use -n {len(chosen)}, or --device cpu."
        )
    return chosen[: job.workers]


def _narrow(job: Job, listing: Listing, chosen: list[Device]) -> Assignment:
    """Scripts take the device whose index is their local rank, so the mask has to make that true."""
    vendor = listing.vendor
    # Paddle is told a position in the inherited list.
    selected = job.devices and job.framework != "paddle"
    if not vendor.masks or not (selected or job.virtual_local_rank or needs_uuids(listing)):
        return Assignment(vendor, chosen, [DeviceView(device.index) for device in chosen])
    if mask_in_force(vendor, os.environ)[0].order != "kept":
        chosen = sorted(chosen, key=lambda device: device.index)
    views = narrowed(listing, [device.label for device in chosen], os.environ, alone=job.virtual_local_rank)
    return Assignment(
        vendor, [replace(device, index=view.index) for device, view in zip(chosen, views, strict=True)], views
    )


def share_cores(devices: Sequence[Device], threads: int) -> Sequence[list[int] | None]:
    """Equal shares of the allowed CPUs, each as near to its worker's device as equal shares permit.

    Nobody is bound if a share would be too small for the worker's threads, or a single CPU: with no room for
    gloo's own threads beside it, a torch script that ends without destroying its group can abort at exit.
    """
    count = len(devices)
    if (
        count == 1
        or not hasattr(os, "sched_setaffinity")
        or count * max(2, threads) > len(host.allowed_cpus())
    ):
        return [None] * count
    cpus = host.cpus_by_locality()
    order = sorted(range(count), key=lambda worker: devices[worker].numa_node or 0)
    shares = {
        worker: cpus[place * len(cpus) // count : (place + 1) * len(cpus) // count]
        for place, worker in enumerate(order)
    }
    return [shares[worker] for worker in range(count)]
