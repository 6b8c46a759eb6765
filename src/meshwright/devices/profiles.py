"""The rates of a kind of device, from which plans are costed: the built-in profiles, and users' files."""

from __future__ import annotations

import difflib
import json
import os
import re
import sys
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from meshwright.errors import DeviceError, MeshwrightError
from meshwright.support.units import parse_bytes

_Rate = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
_Count = Annotated[int, msgspec.Meta(gt=0)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Rates that one rank can reach in practice. Link rates are for one direction."""

    name: str
    memory_bytes: _Count | None = None
    flops_per_second: _Rate
    """In matrix products of 16-bit floats."""
    float32_flops_per_second: _Rate
    memory_bytes_per_second: _Rate
    link_bytes_per_second: _Rate
    network_bytes_per_second: _Rate
    """Between hosts."""
    devices_per_host: _Count
    collective_seconds: _Seconds
    operator_seconds: _Seconds
    bytes_per_group: Annotated[int, msgspec.Meta(ge=0)] = 0
    """What the collective library reserves for each group of ranks."""
    peer_bytes_per_second: _Rate | None = None
    """Where devices are wired in pairs and not through a switch: the rate to any one other device."""
    device_type: Annotated[str, msgspec.Meta(pattern=r"^[a-z]+$")] | None = None
    """As torch names it, such as "cuda" or "npu". A plan is captured for it; without one, for the CPU."""


_GIB, _TIB = 2**30, 2**40
HCCL_GROUP_BYTES = 400 * 2**20
"""Each communicator takes twice HCCL_BUFFSIZE, whose default is 200 MB (HCCL's user guide)."""
NCCL_GROUP_BYTES = 700 * 2**20
"""A user measured 544 MB for a pair of A100s with NVLink and 688 MB for more (NVIDIA/nccl on GitHub, 2023).
It grows with the number of channels. Unverified on other cards."""
GROUP_BYTES = {"hccl": HCCL_GROUP_BYTES, "nccl": NCCL_GROUP_BYTES}


def _from_peaks(
    name: str,
    memory_gib: int,
    tflops: tuple[float, float],
    memory_rate: float,
    link_gb: float,
    network_gb: float,
    devices_per_host: int = 8,
    peer_gb: float | None = None,
) -> Profile:
    """`tflops` is for 16 and for 32 bits.

    The shares of the peaks that are reached (0.7 of compute and links, 0.6 of memory) and the fixed costs are
    those of Huawei's performance model (Ascend/msmodeling, tensor_cast/device.py), which calls them
    uncalibrated. For NVIDIA they are unverified; one set for all keeps the vendors comparable.
    """
    return Profile(
        name=name,
        memory_bytes=memory_gib * _GIB,
        flops_per_second=0.7 * tflops[0] * 1e12,
        float32_flops_per_second=0.7 * tflops[1] * 1e12,
        memory_bytes_per_second=0.6 * memory_rate,
        link_bytes_per_second=0.7 * link_gb * 1e9,
        network_bytes_per_second=0.7 * network_gb * 1e9,
        devices_per_host=devices_per_host,
        collective_seconds=10e-6,
        operator_seconds=5e-6,
        bytes_per_group=HCCL_GROUP_BYTES if name.startswith("ascend") else NCCL_GROUP_BYTES,
        peer_bytes_per_second=peer_gb and 0.7 * peer_gb * 1e9,
        device_type="npu" if name.startswith("ascend") else "cuda",
    )


_PROFILES = (
    # NVIDIA's figures for the SXM parts, dense, as listed at glennklockwood.com/garden/processors. float32 is
    # without TF32, as in PyTorch by default. The network is a DGX's one adapter per GPU (200 or 400 Gb/s).
    _from_peaks("a100", 80, (312, 19.5), 2.039e12, 300, 25),
    _from_peaks("a100-40gb", 40, (312, 19.5), 1.555e12, 300, 25),
    _from_peaks("h100", 80, (989.4, 66.9), 3.35e12, 450, 50),
    # Ascend. 16-bit rates are cores x clock x 8192, from CANN's platform_config/*.ini, which also gives the
    # memory. float32, bandwidth and links are from Huawei's model, whose products we paired with chips by
    # their rates. An A2's 196 GB/s is the sum over a full mesh of 8 devices, so a pair has 28.
    # Unverified: the 910B1's float32 and bandwidth are the 910B2's.
    _from_peaks("ascend-910b1", 64, (364, 99.5), 1.6 * _TIB, 196, 25, peer_gb=28),
    _from_peaks("ascend-910b2", 64, (354, 99.5), 1.6 * _TIB, 196, 25, peer_gb=28),
    _from_peaks("ascend-910b3", 64, (295, 83), 1.6 * _TIB, 196, 25, peer_gb=28),
    _from_peaks("ascend-910b4", 32, (246, 75), 0.8 * _TIB, 196, 25, peer_gb=28),
    _from_peaks("ascend-910b4-1", 64, (246, 75), 1.6 * _TIB, 196, 25, peer_gb=28),
    # A3: a rank is one die. Unverified: the network, which is the A2's (so not a super-pod), and the 9392's
    # float32 and bandwidth, which are the 9382's.
    _from_peaks("ascend-910-9362", 64, (246, 75), 1.6 * _TIB, 196, 25, 16),
    _from_peaks("ascend-910-9382", 64, (354, 99.5), 1.6 * _TIB, 196, 25, 16),
    _from_peaks("ascend-910-9392", 64, (364, 99.5), 1.6 * _TIB, 196, 25, 16),
    # First generation and 310P: memory from npu-smi; the 910s' links and the 310P's bandwidth from the press.
    # Unverified: the 910s' bandwidth, the 310P's PCIe link, the networks, and float32 (1/64 of the cube).
    _from_peaks("ascend-910a", 32, (262, 4.1), 1.2e12, 90, 12.5),
    _from_peaks("ascend-910b-gen1", 32, (221, 3.5), 1.2e12, 90, 12.5),
    _from_peaks("ascend-310p3", 21, (69, 1.1), 204e9, 16, 12.5),
)
BUILT_IN = {profile.name: profile for profile in _PROFILES}

_SAME_RATES = {
    "ascend-910b2c": "ascend-910b2",
    "ascend-910-9381": "ascend-910-9382",
    "ascend-910-9391": "ascend-910-9392",
}
_AMBIGUOUS = {
    "ascend-910b": "the A2 family (ascend-910b1 to ascend-910b4) and an older chip (ascend-910b-gen1)",
    "ascend-910c": "several A3 chips (ascend-910-9362, ascend-910-9382 and ascend-910-9392)",
}
_MOST_CHARACTERS = 1 << 14
"""The time and memory that tomllib takes for a dotted key grow with the square of its length."""
_FLAT = "Give each key a number or a text, at the top level."


def load_profile(name_or_file: str | os.PathLike[str]) -> Profile:
    """A built-in profile by its name, or the one in a `.toml` or `.json` file."""
    if not isinstance(name_or_file, str | os.PathLike):
        raise DeviceError(f"{name_or_file!r} is not a hardware profile. Give a name such as h100, or a file.")
    path = Path(name_or_file).expanduser()
    if isinstance(name_or_file, str) and path.suffix.lower() not in (".toml", ".json"):
        return _built_in(name_or_file)
    try:
        return _from_fields(_read(path), path.stem)
    except MeshwrightError as error:
        raise DeviceError(f"Hardware profile {path}: {error}") from None


def _built_in(name: str) -> Profile:
    # The driver's own spelling, such as Ascend910_9382, is accepted too.
    key = re.sub(r"^ascend-?", "ascend-", re.sub(r"[_ ]", "-", name.strip().lower()))
    if key in _AMBIGUOUS:
        raise DeviceError(f"Hardware {name!r} names {_AMBIGUOUS[key]}. Choose one; `npu-smi info` tells.")
    if (profile := BUILT_IN.get(_SAME_RATES.get(key, key))) is None:
        raise DeviceError(
            f"No hardware profile is named {name!r}. Give a .toml or .json file, or one of: "
            f"{', '.join(BUILT_IN)}."
        )
    return profile


def _read(path: Path) -> dict[str, Any]:
    is_json = path.suffix.lower() == ".json"
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise DeviceError(
                f"it is over the limit of {_MOST_CHARACTERS:,} characters. A profile is a few lines, so "
                "check the path."
            )
        fields = json.loads(text) if is_json else tomllib.loads(text)
    except OSError as error:
        raise DeviceError(f"cannot read it ({error.strerror}).") from None
    except UnicodeDecodeError:
        raise DeviceError("it is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise DeviceError(f"it is nested too deeply. {_FLAT}") from None
    except ValueError as error:
        raise DeviceError(f"it is not valid {'JSON' if is_json else 'TOML'}. {error}.") from None
    if not isinstance(fields, dict):
        raise DeviceError('it must hold one object, such as {"base": "h100", "memory_bytes": "40GiB"}.')
    if nested := [key for key, value in fields.items() if isinstance(value, dict | list)]:
        raise DeviceError(f"{nested[0]!r} holds a list or a table. {_FLAT}")
    return fields


def _from_fields(fields: dict[str, Any], default_name: str) -> Profile:
    keys = ["base", *Profile.__struct_fields__]
    for key in fields:
        if key not in keys:
            close = difflib.get_close_matches(key.lower(), keys, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(keys)}."
            raise DeviceError(f"{key!r} is not a key. {hint}")
    base = msgspec.structs.asdict(_built_in(str(fields.pop("base")))) if "base" in fields else {}
    fields = base | {"name": default_name} | fields
    declared = msgspec.structs.fields(Profile)
    if missing := [field.name for field in declared if field.required and field.name not in fields]:
        raise DeviceError(f'it lacks {", ".join(missing)}. Add them, or start from another: base = "h100".')
    given = (field for field in declared if field.name in fields)
    return Profile(**{field.name: _checked(field, fields[field.name]) for field in given})


def _checked(field: msgspec.structs.FieldInfo, value: object) -> Any:
    try:
        if field.name in ("memory_bytes", "bytes_per_group") and isinstance(value, str):
            return parse_bytes(value)
        return msgspec.convert(value, field.type, strict=False)
    except (msgspec.ValidationError, MeshwrightError) as error:
        raise DeviceError(f"{field.name} cannot be {value!r}: {str(error).rstrip('.')}.") from None
