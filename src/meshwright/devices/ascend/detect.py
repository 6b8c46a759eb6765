"""Find Ascend NPUs: AscendCL in a child process, then `npu-smi`, then `/dev/davinci<N>`."""

import json
import os
import re
import shutil
from pathlib import Path

from meshwright.devices import host
from meshwright.devices.ascend import smi
from meshwright.devices.ascend.abi import find_library
from meshwright.devices.ascend.chips import has_bfloat16, hccl_dtypes
from meshwright.devices.ascend.messages import attach_to_uncaught
from meshwright.devices.masks import Entries, Mask
from meshwright.devices.model import MIB, Device
from meshwright.devices.probe import Probe, from_device_files, last_line
from meshwright.devices.vendors import Vendor


def _from_acl(probe: Probe, files: list[int]) -> list[Device] | None:
    def read(output: str) -> list[Device]:
        answer = json.loads(last_line(output, limit=None))  # the runtime may log to stdout first
        sizes = answer["memory_bytes"]
        # AscendCL speaks only of logical ids. They follow the order of the device files.
        physical_ids = files if len(files) == len(sizes) else range(len(sizes))
        return [
            Device("ascend", index, str(physical_id), answer["soc"] or "Ascend NPU", size)
            for index, (physical_id, size) in enumerate(zip(physical_ids, sizes, strict=True))
        ]

    if (library := find_library()) is None:
        return None
    return probe.ask_python(str(Path(__file__).with_name("query.py")), read, str(library), name="AscendCL")


def _from_smi(probe: Probe, files: list[int]) -> list[Device] | None:
    # An ordinary user's PATH often lacks the sbin folder in which the driver puts it.
    tool = shutil.which("npu-smi") or str(host.system_path("/usr/local/sbin/npu-smi"))
    chips = probe.ask([tool, "info"], smi.read_info) or probe.ask([tool, "info", "-m"], smi.read_mapping)
    if not chips:
        return None
    chips.sort(key=lambda chip: chip.device_id)
    if files and set(files) < {chip.device_id for chip in chips}:
        chips = [chip for chip in chips if chip.device_id in files]  # the rest are not in this container
    # Some models print a logical id where others print the physical one.
    physical_ids = files if len(files) == len(chips) else [chip.device_id for chip in chips]

    full_name = None
    if chips[0].name == "Ascend910":  # an A3, whose table leaves out the model
        board = [tool, "info", "-t", "board", "-i", str(chips[0].npu_id), "-c", "0"]
        full_name = probe.ask(board, smi.read_board_name)
    return [
        Device(
            kind="ascend",
            index=index,
            physical_id=str(physical_id),
            name=full_name or "Ascend" + chip.name.removeprefix("Ascend").strip(),
            memory_bytes=None if chip.memory_total_mb is None else chip.memory_total_mb * MIB,
            used_bytes=None if chip.memory_used_mb is None else chip.memory_used_mb * MIB,
            health=chip.health,
            numa_node=host.pci_numa_node(chip.bus),
        )
        for index, (physical_id, chip) in enumerate(zip(physical_ids, chips, strict=False))
    ]


def _detect(probe: Probe) -> list[Device]:
    files = host.numbered("/dev", "davinci")
    devices = _from_acl(probe, files)
    if devices is None:  # a count of 0 from the runtime is an answer
        devices = _from_smi(probe, files) or from_device_files("ascend", "davinci", "Ascend NPU")
    if devices and "NPU_VISIBLE_DEVICES" in os.environ and "ASCEND_RT_VISIBLE_DEVICES" not in os.environ:
        probe.warn("The Ascend runtime ignores NPU_VISIBLE_DEVICES. Set ASCEND_RT_VISIBLE_DEVICES instead.")
    return devices


def _read_mask(value: str) -> Entries:
    """Digits and single commas, strictly ascending. Reading stops at anything else."""
    readable = re.match(r"[0-9]+(,[0-9]+)*", value)
    ids = [int(entry) for entry in readable[0].split(",")] if readable else []
    rest = value[readable.end() :] if readable else value
    return Entries([str(entry) for entry in ids], None if rest in ("", ",") else f"reading stops at '{rest}'")


VENDOR = Vendor(
    kind="ascend",
    detect=_detect,
    torch_type="npu",
    collectives="hccl",
    torch_module="torch_npu",
    masks=(Mask(("ASCEND_RT_VISIBLE_DEVICES",), _read_mask, order="ascending"),),
    bfloat16=has_bfloat16,
    collective_dtypes=hccl_dtypes,
    in_worker=attach_to_uncaught,
    ray_resource="NPU",
    paddle_type="npu",
    paddle_plugin=True,
)
