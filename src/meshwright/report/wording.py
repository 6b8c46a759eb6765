"""The sentences that the terminal and the page share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from meshwright.planning.summary import Collective, Summary, Weight
from meshwright.report import grouping
from meshwright.support.units import format_bytes


def fits(summary: Summary) -> bool | None:
    """None where no limit is known."""
    if summary.limit_bytes is None:
        return None
    return all(peak <= limit for peak, limit in zip(summary.peak_bytes, summary.limit_bytes, strict=True))


def verdict(summary: Summary) -> str:
    fullest = grouping.memory(summary)[0]
    is_even = len(set(map(format_bytes, summary.peak_bytes))) == 1
    is_even &= len(set(summary.limit_bytes or ())) < 2
    where = "per device" if is_even else "on the fullest device"
    peak, step = format_bytes(fullest.peak_bytes), seconds(summary.step_seconds)
    time = f"about {step} per {'training step' if summary.train else 'call'}"
    if fullest.limit_bytes is None:
        return f"Needs {peak} {where} (no limit given), {time}."
    answer = "Fits" if fits(summary) else "Does not fit"
    return f"{answer}: {peak} of {format_bytes(fullest.limit_bytes)} {where}, {time}."


def devices(summary: Summary) -> str:
    mesh = summary.mesh
    names = summary.hardware * mesh.size if len(summary.hardware) == 1 else summary.hardware
    kinds = " and ".join(f"{count} x {name}" for name, count in Counter(names).items())
    return (
        f"{kinds} as {','.join(f'{name}={size}' for name, size in zip(mesh.names, mesh.shape, strict=True))}"
    )


def captured_for(summary: Summary) -> str:
    """A sentence, with a space before it."""
    return f" Captured for {summary.device_type}." if summary.device_type else ""


def seconds(amount: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "us")):
        if amount >= scale * 0.9995 or unit == "us":
            break
    return f"{amount / scale:.0f} {unit}" if amount >= 99 * scale else f"{amount / scale:.3g} {unit}"


def share(part: float, whole: float) -> str:
    return "<1%" if 0 < part < whole / 100 else f"{part / whole if whole else 0:.0%}"


def shape(weight: Weight) -> str:
    return " x ".join(map(str, weight.shape)) or "scalar"


def layout(weight: Weight) -> str:
    """As `--shard` takes it, such as `tp,None`."""
    axes = {split.dim: "+".join(split.axes) for split in weight.splits}
    return ",".join(axes.get(dim, "None") for dim in range(len(weight.shape))) if axes else "whole"


def byte_range(sizes: Iterable[int]) -> str:
    ordered = sorted(sizes)
    least, most = format_bytes(ordered[0]), format_bytes(ordered[-1])
    return most if least == most else f"{least} to {most}"


def action(collective: Collective) -> str:
    return f"{collective.kind} over {collective.axis}{', backward' if collective.is_backward else ''}"


def place(module: str, line: str) -> str:
    return (module or "the top module") + (f" ({line})" if line else "")
