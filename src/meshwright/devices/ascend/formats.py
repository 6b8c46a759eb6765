"""Whether weights are kept in Ascend's private format FRACTAL_NZ, and the chip that decides the default."""

from __future__ import annotations

import os
import re

from meshwright.errors import MeshwrightError

MODES = ("plain", "private")
NZ_DTYPES = frozenset({"float16", "bfloat16", "int8"})
"""Those in which a matrix product takes an NZ weight. float32 weights stay plain in either mode."""

_VARIABLE = "MS_FORMAT_MODE"
_MODE_OF_VARIABLE = {"0": "private", "1": "plain"}

# By the chip's name without "Ascend". A bare 910B is a first-generation chip, so no prefix will do.
_FAMILIES = {
    "ascend910": r"910(A|B|ProA|ProB|PremiumA)?",
    "ascend910b": r"910B\d(C|-\d)?",
    "ascend910_93": r"910_93\d\d",
    "ascend310p": r"310P\d?",
    "ascend310b": r"310B\d?",
    "ascend310": r"310",
}
_PRIVATE_BY_DEFAULT = {"ascend910", "ascend310p", "ascend310b", "ascend310"}
"""torch_npu turns private formats off from the A2 on."""


def weights_are_nz(profile_name: str, requested: str | None = None) -> bool:
    """What was requested, or else what MS_FORMAT_MODE says, or else the chip's default.

    The variable counts only for Ascend profiles, so one that is left in a shell changes no other plan.
    """
    if requested is not None:
        if requested not in MODES:
            raise MeshwrightError(f"{requested!r} is not a format mode. Use 'plain' or 'private'.")
        return requested == "private"
    if not is_ascend(profile_name):
        return False
    if value := os.environ.get(_VARIABLE, "").strip():
        if value not in _MODE_OF_VARIABLE:
            raise MeshwrightError(
                f"{_VARIABLE}={value} is not a format mode. Use 0 for private formats or 1 for plain ones."
            )
        return _MODE_OF_VARIABLE[value] == "private"
    soc = soc_name(profile_name)
    # An A3 whose full name cannot be read also calls itself Ascend910, and plain weights suit every chip.
    return soc is not None and soc != "Ascend910" and soc_family(soc) in _PRIVATE_BY_DEFAULT


def is_ascend(profile_name: str) -> bool:
    return profile_name.strip().lower().startswith("ascend")


def soc_name(name: str) -> str | None:
    """CANN's spelling of a profile's or a chip's name, such as Ascend910_9382. None for an unknown chip."""
    if not is_ascend(name):
        return None
    chip = name.strip()[len("ascend") :].strip("-_ ").upper().removesuffix("-GEN1")
    chip = chip.replace("910-93", "910_93").replace("PRO", "Pro").replace("PREMIUM", "Premium")
    return f"Ascend{chip}" if soc_family(f"Ascend{chip}") else None


def soc_family(soc: str) -> str | None:
    """The folder of the operator library that describes this chip."""
    chip = soc.removeprefix("Ascend")
    return next((family for family, chips in _FAMILIES.items() if re.fullmatch(chips, chip)), None)
