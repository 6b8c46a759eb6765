"""Cambricon MLUs: `cnmon`, then `/dev/cambricon_dev<N>`."""

import re

from meshwright.devices.masks import Mask
from meshwright.devices.model import MIB, Device
from meshwright.devices.probe import Probe, from_device_files, last_line
from meshwright.devices.vendors import Vendor


def _read_cnmon(output: str) -> list[Device]:
    _, *parts = re.split(r"(?m)^\s*Card (\d+)\b", output)
    if not parts:
        raise ValueError(last_line(output))
    devices = []
    for index, (number, block) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
        name = re.search(r"Product[^:\n]*:\s*(\S.*)", block)
        total = re.search(r"Total[^:\n]*:\s*(\d+)\s*MiB", block)
        uuid = re.search(r"UUID\s*:\s*(\S+)", block)
        devices.append(
            Device(
                kind="cambricon",
                index=index,
                physical_id=number,
                name=name[1].strip() if name else "Cambricon MLU",
                memory_bytes=int(total[1]) * MIB if total else None,
                uuid=uuid[1] if uuid else None,
            )
        )
    return devices


def _detect(probe: Probe) -> list[Device]:
    listed = probe.ask(["cnmon", "info", "-m"], _read_cnmon)
    return listed or from_device_files("cambricon", "cambricon_dev", "Cambricon MLU")


VENDOR = Vendor(
    kind="cambricon",
    detect=_detect,
    torch_type="mlu",
    collectives="cncl",
    torch_module="torch_mlu",
    masks=(Mask(("CN_VISIBLE_DEVICES", "MLU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),),
    bfloat16=lambda device: not re.search(r"MLU[23]\d\d", device.name),
    ray_resource="MLU",
    paddle_type="mlu",
    paddle_plugin=True,
)
