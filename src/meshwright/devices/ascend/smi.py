"""Read what `npu-smi` prints. Widths and columns vary with the driver and the chip."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise

from meshwright.devices.probe import last_line


@dataclass(frozen=True)
class Chip:
    """One device. A card (`npu_id`) holds one or two."""

    device_id: int
    npu_id: int
    chip_id: int | None
    name: str
    health: str | None = None
    memory_used_mb: int | None = None
    memory_total_mb: int | None = None
    bus: str | None = None


def read_info(output: str) -> list[Chip]:
    """The table of `npu-smi info`, in which each chip takes two rows."""
    lines = [line.strip() for line in output.split("Process id")[0].splitlines()]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    rows = [row for row in rows if len(row) >= 3]
    chips = []
    for upper, lower in pairwise(rows):
        card = re.fullmatch(r"(\d+)\s+(\S.*)", " ".join(upper[:-2]))
        if card and re.fullmatch(r"[A-Za-z]+", upper[-2]) and re.fullmatch(r"[\d ]*", lower[0]):
            chips.append(_chip(int(card[1]), card[2], upper[-2], lower))
    if not chips:
        raise ValueError(last_line(output))
    return chips


def _chip(npu_id: int, name: str, health: str, lower: list[str]) -> Chip:
    ids = [int(number) for number in lower[0].split()]  # the chip, then on some models the device
    # Where there is HBM, its pair comes after that of DDR.
    memory = re.search(r"(\d+)\s*/\s*(\d+)$", lower[-1])
    return Chip(
        device_id=ids[1] if len(ids) > 1 else npu_id,
        npu_id=npu_id,
        chip_id=ids[0] if ids else None,
        name=name,
        health=health,
        memory_used_mb=int(memory[1]) if memory else None,
        memory_total_mb=int(memory[2]) if memory else None,
        bus=lower[-2] if ":" in lower[-2] else None,
    )


def read_mapping(output: str) -> list[Chip]:
    """The columns of `npu-smi info -m`, which also lists each card's microcontroller."""
    table = [re.split(r"\s{2,}|\t", line.strip()) for line in output.splitlines() if line.strip()]
    header = next((cells for cells in table if cells[0] == "NPU ID"), [])
    rows = [dict(zip(header, cells, strict=False)) for cells in table if cells[0].isdecimal()]
    rows = [row for row in rows if row.get("Chip Name", "Mcu").lower() != "mcu"]
    if not rows:
        raise ValueError(last_line(output))
    one_chip_per_card = max(Counter(row["NPU ID"] for row in rows).values()) == 1

    def device_id(position: int, row: dict[str, str]) -> int:
        columns = ("Chip Phy-ID", "NPU ID" if one_chip_per_card else "Chip Logic ID")
        return next((int(row[column]) for column in columns if row.get(column, "").isdecimal()), position)

    return [
        Chip(
            device_id=device_id(position, row),
            npu_id=int(row["NPU ID"]),
            chip_id=int(row["Chip ID"]) if row.get("Chip ID", "").isdecimal() else None,
            name=row["Chip Name"],
        )
        for position, row in enumerate(rows)
    ]


def read_board_name(output: str) -> str | None:
    """An A3's full name, from `npu-smi info -t board`."""
    fields = dict(re.findall(r"(?m)^\s*(Chip Name|NPU Name)\s*:\s*(\S+)", output))
    return f"{fields['Chip Name']}_{fields['NPU Name']}" if len(fields) == 2 else None
