"""Every check, in an order in which a fault comes before what it breaks."""

from collections.abc import Iterator

from meshwright.devices import Listing, survey, vendor
from meshwright.doctor import machine, versions
from meshwright.doctor.device_checks import collective, exercise
from meshwright.doctor.result import Check


def examine(kind: str | None, seconds: float) -> Iterator[Check]:
    """Of one kind of device, or of all. Each child process gets `seconds`."""
    listings = survey(kind)
    torch = versions.torch_check()
    yield torch
    # torch loads it by itself, so a wrong one breaks every job, with or without an NPU.
    if versions.has_torch_npu() and all(listing.vendor.kind != "ascend" for listing in listings):
        yield from filter(None, [versions.package_check(vendor("ascend"))])
    yield machine.shared_memory_check(max(2, *(len(listing.visible) for listing in listings)))
    for listing in listings:
        yield from machine.listing_checks(listing)
        if listing.visible:
            yield from _use(listing, torch.status == "ok", seconds)
        elif kind is not None:
            remedy = "Check the driver and the mask; `meshwright devices` shows what was found."
            yield Check(f"{kind} devices", "failed", "None is visible.", remedy)


def _use(listing: Listing, has_torch: bool, seconds: float) -> Iterator[Check]:
    kind, working = listing.vendor.kind, listing.visible

    def sift(through: str) -> Iterator[Check]:
        nonlocal working
        tried, working = working, []
        for device, check in zip(tried, exercise(tried, through, seconds), strict=True):
            working += [device] if check.status == "ok" else []
            yield check

    package = versions.package_check(listing.vendor)
    if package:
        yield package
    if kind == "ascend":
        yield from machine.ascend_file_checks()
        yield (cann := versions.cann_check())
        if cann.status == "failed":
            yield Check("ascend devices", "skipped", "They cannot be tried without CANN.")
            return
        yield from sift("AscendCL")
    if listing.vendor.collectives is None:
        yield Check(f"{kind} through torch", "skipped", "torch has no backend for these devices.")
    elif not has_torch or (package and package.status == "failed"):
        blamed = package.subject if package else "torch"
        yield Check(f"{kind} through torch", "skipped", f"Mend '{blamed}' first. The collective waits too.")
    else:
        yield from sift("torch")
        if working or kind != "cpu":
            yield collective(kind, working, seconds)
