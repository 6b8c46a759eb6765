"""Ascend detection: AscendCL, then npu-smi, then the device files."""

import dataclasses
import json
from pathlib import Path

import pytest

from meshwright.devices import Device, collective_dtypes, supports_bfloat16, survey
from meshwright.devices.ascend import smi

SAMPLES = Path(__file__).parents[3] / "shared/data/npu-smi"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
GIB = 1 << 30


def table(name, *ids):
    """`npu-smi info` for chips given as (card, the second row's first cell)."""
    rule = "+------+------+------+\n"
    text = f"{rule}| npu-smi 25.0   Version: 25.0 |\n| NPU Name | Health | Power(W) Hugepages-Usage(page) |\n"
    text += f"| Chip | Bus-Id | AICore(%) Memory-Usage(MB) HBM-Usage(MB) |\n{rule}"
    for card, chip in ids:
        text += f"| {card}  {name} | Warning | - 40  7 / 9 |\n"
        text += f"| {chip} | 0000:C1:00.0 | 0  1 / 2  1024/ 65536 |\n{rule}"
    return (
        text + "| NPU Chip | Process id | Process name | Process memory(MB) |\n| 0  0 | 77 | python | 9 |\n"
    )


def found():
    [listing] = survey("ascend")
    return [
        (device.physical_id, device.name, device.memory_bytes) for device in listing.visible
    ], listing.warnings


@pytest.mark.skipif(not EXPECTED, reason="the real npu-smi samples are not part of the repository")
@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.glob("*.txt")) or ["absent"])
def test_real_samples(machine, sample):
    text, expected = (SAMPLES / sample).read_text(), EXPECTED[sample]["devices"]
    machine.tool("npu-smi", {"*": text})
    devices, warnings = found()
    assert [(physical_id, size) for physical_id, _, size in devices] == [
        (str(chip["device_id"]), chip["memory_total_mb"] << 20) for chip in expected
    ]
    if expected:
        chips = [dataclasses.asdict(chip) for chip in smi.read_info(text)]
        assert [{key: chip[key] for key in expected[0]} for chip in chips] == expected
        assert warnings == []
    else:
        assert len(warnings) == 1 and "npu-smi" in warnings[0] and "-8005" in warnings[0]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", " \n\n"])
def test_table(machine, line_end):
    machine.tool("npu-smi", {"info": table("910B2", (2, "0"), (6, "0")).replace("\n", line_end)})
    machine.write("/sys/bus/pci/devices/0000:c1:00.0/numa_node", "3\n")
    assert survey("ascend")[0].visible[1] == Device(
        "ascend", 1, "6", "Ascend910B2", 64 * GIB, used_bytes=GIB, health="Warning", numa_node=3
    )


def test_an_a3_module_is_two_devices_and_its_board_has_the_full_name(machine):
    board = "\tNPU ID     : 1\n\tChip Name  : Ascend910\n\tNPU Name   : 9382\n"
    machine.tool(
        "npu-smi", {"info": table("Ascend910", (1, "0  2"), (1, "1  3")), "info -t board -i 1 -c 0": board}
    )
    assert found() == ([("2", "Ascend910_9382", 64 * GIB), ("3", "Ascend910_9382", 64 * GIB)], [])


def test_a_container_has_only_the_devices_whose_files_it_has(machine):
    machine.tool("npu-smi", {"info": table("910B2", *[(card, "0") for card in range(8)])})
    machine.device_files("davinci", [4, 5])
    assert [physical_id for physical_id, _, _ in found()[0]] == ["4", "5"]


def test_the_mapping_skips_microcontrollers_and_keeps_gaps(machine):
    machine.ascend_slots([0, 1, 3, 4])
    devices = survey("ascend")[0].visible
    assert [(device.label, device.physical_id) for device in devices] == list(
        zip("0123", "0134", strict=True)
    )
    assert {device.name for device in devices} == {"Ascend910B3"}


def test_control_nodes_and_virtual_slices_are_not_devices(machine):
    for name in (
        "davinci10",
        "davinci2",
        "davinci_manager",
        "devmm_svm",
        "hisi_hdc",
        "vdavinci100",
        "davinci3x",
    ):
        machine.write(f"/dev/{name}")
    assert found() == ([("2", "Ascend NPU", None), ("10", "Ascend NPU", None)], [])


@pytest.mark.parametrize(("flags", "gib"), [([], 65), (["-DOLD"], 61)])
def test_ascendcl_comes_first_and_is_never_loaded_here(machine, flags, gib):
    machine.library("libascendcl.so", "ascendcl.c", *flags)
    machine.tool("npu-smi", {"info": table("310P3", (0, "0"))})
    machine.device_files("davinci", [4, 5])
    machine.set(ASCEND_RT_VISIBLE_DEVICES="1")
    assert found() == ([("5", "Ascend910B3", gib * GIB)], [])
    assert str(machine.lib) not in Path("/proc/self/maps").read_text()


def test_ascendcl_is_found_under_its_new_name_in_the_toolkit(machine):
    machine.library("libacl_rt.so", "ascendcl.c")
    machine.lib.rename(machine.root / "lib64")
    machine.set(ASCEND_HOME_PATH=machine.root)
    assert len(found()[0]) == 2


def test_a_count_of_zero_is_an_answer(machine):
    machine.library("libascendcl.so", "ascendcl.c")
    machine.device_files("davinci", [0])
    machine.set(ACL_FAULT="none")
    assert found() == ([], [])


@pytest.mark.parametrize(
    ("fault", "timeout", "warning"),
    [
        ("aclInit=crash", 60, "signal 6"),
        ("aclInit=507899", 60, "aclInit gave error 507899"),
        ("aclInit=hang", 0.5, "did not answer in 0.5 s"),
    ],
)
def test_a_broken_runtime_costs_a_warning(machine, fault, timeout, warning):
    machine.library("libascendcl.so", "ascendcl.c")
    machine.device_files("davinci", [3])
    machine.set(ACL_FAULT=fault, MESHWRIGHT_PROBE_TIMEOUT=timeout)
    devices, [message] = found()
    assert devices == [("3", "Ascend NPU", None)]
    assert message.startswith("AscendCL") and warning in message


@pytest.mark.parametrize(
    ("soc", "supported"),
    [
        ("Ascend910B", False),
        ("Ascend910A", False),
        ("Ascend910ProB", False),
        ("Ascend310P3", False),
        ("Ascend310B4", False),
        ("Ascend910B1", True),
        ("Ascend910B4-1", True),
        ("Ascend910_9382", True),
        ("Ascend950PR", True),
    ],
)
def test_bfloat16_goes_by_the_whole_name(soc, supported):
    assert supports_bfloat16(Device("ascend", 0, "0", soc)) is supported


@pytest.mark.parametrize(
    ("soc", "extra"),
    [
        ("Ascend910B", {"int64"}),
        ("Ascend310P3", {"int16"}),
        ("Ascend910B3", {"int16", "int64", "bfloat16"}),
        ("Ascend910_9382", {"int16", "int64", "bfloat16"}),
        ("Ascend NPU", set()),
    ],
)
def test_what_hccl_reduces(soc, extra):
    assert collective_dtypes(Device("ascend", 0, "0", soc)) == {"int8", "int32", "float16", "float32"} | extra


def test_other_collectives_reduce_anything():
    assert collective_dtypes(Device("cuda", 0, "0", "NVIDIA H100")) is None
