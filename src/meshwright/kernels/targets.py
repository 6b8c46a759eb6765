"""What kernels are listed and built for: the CPU, CUDA, or one Ascend chip."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from meshwright.devices.ascend.formats import is_ascend, soc_name
from meshwright.devices.profiles import BUILT_IN
from meshwright.errors import MeshwrightError

_CHOICES = "cpu, cuda, or an Ascend chip such as ascend-910b3 or Ascend310P3"


@dataclass(frozen=True)
class Target:
    kind: str
    soc: str = ""
    """For Ascend, the chip as CANN spells it."""

    def __str__(self) -> str:
        return self.soc or self.kind


def parse_target(text: str) -> Target:
    """Plain "ascend" leaves the chip to the plan."""
    name = text.strip().lower()
    if name == "ascend-910b":
        raise MeshwrightError(
            f"--target {text} can mean the A2 family or an older chip. Give one of ascend-910b1 to "
            "ascend-910b4, or ascend-910b-gen1; `npu-smi info` tells."
        )
    if name in ("cpu", "cuda", "ascend"):
        return Target(name)
    if (target := _of_profile(name)) is None:
        raise MeshwrightError(f"--target {text} is not known. Give {_CHOICES}.")
    return target


def choose(asked: Target | None, profiles: Sequence[str]) -> tuple[Target, list[int]]:
    """The target, and the positions among the ranks' `profiles` that it is for."""
    planned = [_of_profile(name) for name in profiles]
    fitting = [each for each in planned if each and (asked in (None, each, Target(each.kind)))]
    distinct = list(dict.fromkeys(fitting))
    if len(distinct) > 1:
        raise MeshwrightError(
            f"The plan has ranks for {' and '.join(map(str, distinct))}. Name one at a time with --target."
        )
    if distinct and (asked or None not in planned):
        return distinct[0], [position for position, each in enumerate(planned) if each == distinct[0]]
    if asked is None or asked == Target("ascend"):
        unknown = next(
            (name for name, each in zip(profiles, planned, strict=True) if each is None), profiles[0]
        )
        raise MeshwrightError(
            f"The plan is for {unknown!r}, which does not say what to build for. Give --target: {_CHOICES}."
        )
    return asked, list(range(len(profiles)))


def serves(target: Target, profiles: Sequence[str]) -> bool:
    """Whether a plan for these profiles was made for the target, as far as their names tell."""
    return any(_of_profile(name) in (target, None) for name in profiles)


def _of_profile(name: str) -> Target | None:
    if is_ascend(name):
        soc = soc_name(name)
        return Target("ascend", soc) if soc else None
    if name in BUILT_IN or name == "this machine (cuda)":
        return Target("cuda")
    return Target("cpu") if re.search(r"\bcpu\b", name, re.IGNORECASE) else None
