"""Intel Gaudi: `hl-smi`, then `/dev/accel`. Masks name module ids, which are not the tool's indices."""

import csv

from meshwright.devices import host
from meshwright.devices.masks import Mask, read_names
from meshwright.devices.model import MIB, Device
from meshwright.devices.probe import Probe, last_line
from meshwright.devices.vendors import Vendor


def _read_smi(output: str) -> list[Device]:
    if "module_id" not in output:
        raise ValueError(last_line(output))
    header, *rows = csv.reader(output.strip().splitlines(), skipinitialspace=True)
    columns = [title.split()[0] for title in header]  # a title may end in its unit
    cards = sorted(
        (dict(zip(columns, row, strict=False)) for row in rows if row),
        key=lambda card: int(card["module_id"]),
    )
    return [
        Device(
            kind="gaudi",
            index=index,
            physical_id=card["index"],
            name=card.get("name", "Gaudi"),
            memory_bytes=int(card["memory.total"].split()[0]) * MIB if "memory.total" in card else None,
            label=str(int(card["module_id"])),
            numa_node=host.pci_numa_node(card.get("bus_id")),
        )
        for index, card in enumerate(cards)
    ]


def _from_accel_files() -> list[Device]:
    modules = []
    for number in host.numbered("/dev/accel", "accel"):
        card = host.system_path(f"/sys/class/accel/accel{number}/device")
        if host.read_text(card / "vendor") == "0x1da3":  # other vendors use this folder too
            module = host.read_int(card / "module_id")
            modules.append((number if module is None else module, number))
    return [
        Device("gaudi", index, str(number), "Gaudi", label=str(module))
        for index, (module, number) in enumerate(sorted(modules))
    ]


def _detect(probe: Probe) -> list[Device]:
    query = ["hl-smi", "-Q", "index,module_id,name,memory.total,bus_id", "-f", "csv"]
    return probe.ask(query, _read_smi, name="hl-smi") or _from_accel_files()


VENDOR = Vendor(
    kind="gaudi",
    detect=_detect,
    torch_type="hpu",
    collectives="hccl",
    torch_module="habana_frameworks.torch",
    masks=(Mask(("HABANA_VISIBLE_MODULES",), read_names, skips_unknown=True),),
    ray_resource="HPU",
    paddle_type="intel_hpu",
    paddle_plugin=True,
)
