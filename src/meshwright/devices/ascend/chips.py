"""What each family of Ascend chips can do. Families go by the whole name, never by a prefix."""

import re

from meshwright.devices.model import Device

# A bare Ascend910B is of the first generation; the A2's names go on with a digit.
_FIRST_GENERATION = re.compile(r"Ascend910(A|B|Pro[AB]|PremiumA)")
_INFERENCE = re.compile(r"Ascend310.*")
_LATER = re.compile(r"Ascend(910B\d.*|910(_\d+)?|950.*)")
_ALWAYS_REDUCED = frozenset({"int8", "int32", "float16", "float32"})


def is_first_generation(device: Device) -> bool:
    return _FIRST_GENERATION.fullmatch(device.name) is not None


def has_bfloat16(device: Device) -> bool:
    return not is_first_generation(device) and not _INFERENCE.fullmatch(device.name)


def hccl_dtypes(device: Device) -> frozenset[str]:
    """What HCCL can reduce. A chip that could not be named gets only what every family has."""
    if is_first_generation(device):
        return _ALWAYS_REDUCED | {"int64"}
    if _INFERENCE.fullmatch(device.name):
        return _ALWAYS_REDUCED | {"int16"}
    if _LATER.fullmatch(device.name):
        return _ALWAYS_REDUCED | {"int16", "int64", "bfloat16"}
    return _ALWAYS_REDUCED
