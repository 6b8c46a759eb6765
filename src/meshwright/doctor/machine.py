"""What can be told without touching a device: masks, device files and shared memory."""

import os
import tempfile
from collections.abc import Iterator

from meshwright.devices import Listing, host
from meshwright.doctor.result import Check, diagnosed
from meshwright.support.units import format_bytes

_SHARED_BYTES_PER_RANK = 3 << 20
_ROOMY_SHARED_BYTES = 1 << 30
_ENLARGE = (
    "Enlarge it with docker run --shm-size=8g, an emptyDir with medium: Memory in Kubernetes, "
    "or mount -o remount,size=8g /dev/shm."
)
_ASCEND_CONTROLS = ("davinci_manager", "devmm_svm", "hisi_hdc")


def listing_checks(listing: Listing) -> Iterator[Check]:
    kind = listing.vendor.kind
    for warning in listing.warnings:
        yield diagnosed(f"{kind} detection", "warning", warning, warning, "See `meshwright devices`.")
    for device in listing.visible:
        if device.health in ("Warning", "Alarm", "Critical") and not device.name.startswith("Ascend310B"):
            remedy = "`npu-smi info -t health -i CARD -c CHIP` gives the reason."
            yield Check(f"{device} health", "warning", f"The driver reports {device.health}.", remedy)
    for problem in listing.problems:
        fault, _, advice = problem.partition(". Valid entries")
        yield Check(f"{kind} mask", "failed", f"{fault}.", f"Valid entries{advice}")
    if listing.problems or not listing.vendor.masks or not (listing.visible or listing.hidden):
        return
    set_here = [name for mask in listing.vendor.masks if (name := mask.variable_in(os.environ))]
    settings = ", ".join(f"{name}={os.environ[name]}" for name in set_here) or "no mask is set"
    detail = f"{len(listing.visible)} of {len(listing.visible) + len(listing.hidden)} visible ({settings})"
    if listing.visible:
        yield Check(f"{kind} mask", "ok", detail)
    else:
        yield Check(f"{kind} mask", "warning", detail, f"To use them, unset {' and '.join(set_here)}.")


def ascend_file_checks() -> Iterator[Check]:
    names = [f"davinci{number}" for number in host.numbered("/dev", "davinci")]
    if not names:
        return
    paths = {f"/dev/{name}": host.system_path(f"/dev/{name}") for name in (*names, *_ASCEND_CONTROLS)}
    if missing := [name for name, path in paths.items() if not path.exists()]:
        remedy = f"If the NPUs do not open, start the container with --device {' --device '.join(missing)}."
        yield Check("ascend files", "warning", f"Missing: {', '.join(missing)}.", remedy)
    if denied := [
        name for name, path in paths.items() if path.exists() and not os.access(path, os.R_OK | os.W_OK)
    ]:
        remedy = "Join the group that owns them (usually HwHiAiUser), and log in again."
        yield Check("ascend files", "warning", f"This user cannot open {', '.join(denied)}.", remedy)


def shared_memory_check(ranks: int) -> Check:
    subject = "shared memory"
    if (sizes := host.shared_memory()) is None:
        return Check(subject, "warning", "There is no /dev/shm.", "Mount one: mount -t tmpfs tmpfs /dev/shm.")
    total, free = sizes
    detail = f"/dev/shm holds {format_bytes(total)}, with {format_bytes(free)} free"
    if free < (needed := ranks * _SHARED_BYTES_PER_RANK):
        return Check(subject, "failed", f"{detail}; {ranks} ranks need {format_bytes(needed)}.", _ENLARGE)
    try:
        with tempfile.TemporaryFile(dir=host.system_path("/dev/shm"), buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        remedy = "Mount it read-write, with mode 1777."
        return Check(subject, "failed", f"/dev/shm cannot be written: {error.strerror}.", remedy)
    if free < _ROOMY_SHARED_BYTES:
        return Check(subject, "warning", f"{detail}. Data loaders and NCCL can need far more.", _ENLARGE)
    return Check(subject, "ok", detail)
