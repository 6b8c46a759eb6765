"""From Ray's ids to ranks, indices and an address, and the script's journey. These need no cluster."""

import os
import random
import shutil
import sys
from pathlib import Path

import pytest

from meshwright.devices import survey
from meshwright.errors import DeviceError, LaunchError
from meshwright.launch.cluster import working_dir
from meshwright.launch.cluster.ranks import (
    Slot,
    by_node,
    device_ids,
    device_label,
    local_index,
    rendezvous_address,
)
from tests.devices.machine import SLICE_UUIDS


def test_ids_are_in_numeric_order_and_nodes_are_told_apart_by_id():
    slots = [Slot(0, node, "192.0.2.1", "same", str(n)) for node in "ab" for n in range(16)]
    random.Random(0).shuffle(slots)
    nodes = by_node(slots, first_node_id="b")
    expected = [str(n) for n in range(16)]
    assert [[(slot.node_id, slot.device_id) for slot in node] for node in nodes] == [
        [(node, label) for label in expected] for node in "ba"
    ]
    assert device_ids(nodes[0]) == expected


@pytest.mark.parametrize(
    ("device_id", "mask", "index"),
    [(3, None, 3), ("3", None, 3), (0, "0", 0), ("0", "0", 0), (5, "4,5", 1), ("GPU-b", "GPU-a,GPU-b", 1)],
)
def test_rays_id_as_a_local_index(device_id, mask, index):
    assert local_index(device_id, "CUDA_VISIBLE_DEVICES", mask) == index


def test_a_mismatch_prints_both_the_id_and_the_mask():
    with pytest.raises(DeviceError, match="assigned device 0, but in its worker CUDA_VISIBLE_DEVICES=4,5"):
        local_index("0", "CUDA_VISIBLE_DEVICES", "4,5")


@pytest.mark.parametrize(
    ("variable", "mask", "device_id"),
    [
        ("ONEAPI_DEVICE_SELECTOR", "level_zero:0,1", "1"),
        ("ZE_AFFINITY_MASK", "3,2", "3"),
        ("ZE_AFFINITY_MASK", "", "1"),
        ("XPU_VISIBLE_DEVICES", "4, 5", "5"),
    ],
)
def test_a_mask_is_read_by_its_vendors_rules(variable, mask, device_id):
    assert local_index(device_id, variable, mask) == 1


@pytest.mark.parametrize(
    ("kind", "variables", "read_by_ray", "ids", "labels"),
    [
        ("cambricon", {"MLU_VISIBLE_DEVICES": "4,5"}, None, ["0", "1"], ["4", "5"]),
        ("cambricon", {"CN_VISIBLE_DEVICES": "5,4"}, ["5", "4"], ["4", "5"], ["4", "5"]),
        ("amd", {"CUDA_VISIBLE_DEVICES": "4,5"}, None, ["0", "1"], ["4", "5"]),
        ("kunlunxin", {"XPU_VISIBLE_DEVICES": "4,5"}, None, ["1", "0"], ["5", "4"]),
        ("intel", {"ONEAPI_DEVICE_SELECTOR": "level_zero:2,3"}, ["2", "3"], ["2", "3"], ["2", "3"]),
    ],
)
def test_rays_ids_stay_within_the_nodes_mask(machine, kind, variables, read_by_ray, ids, labels):
    machine.device_files("cambricon_dev", range(6))
    machine.device_files("xpu", range(6))
    machine.amd(6) if kind == "amd" else machine.intel(cards=2, tiles=2)
    machine.set(**variables)
    [listing] = survey(kind)
    assert [device_label(each, read_by_ray, 2, listing, os.environ) for each in ids] == labels


def test_rays_ids_name_mig_slices_where_those_were_declared(machine):
    machine.nvidia(2, sliced=True)
    [listing] = survey("cuda")
    assert [device_label(each, None, 3, listing, {}) for each in "012"] == [*SLICE_UUIDS, "1"]


@pytest.mark.parametrize(("mask", "device_id", "usable"), [("1,2", "2", "1, 2"), (None, "0", "1, 2, 3")])
def test_a_declared_device_that_cannot_be_used_is_refused(machine, mask, device_id, usable):
    machine.nvidia(4, mig_mode=True)
    machine.set(CUDA_VISIBLE_DEVICES=mask)
    with pytest.raises(DeviceError, match=f"can be used there: {usable}. .*`ray start`"):
        device_label(device_id, None, 4, survey("cuda")[0], os.environ)


def node(ip):
    return [Slot(0, f"id-{ip}", ip, "only-i-know-this.invalid", "0")]


def test_the_address_is_rank_0s_ip_or_loopback_for_one_node():
    assert rendezvous_address([node("192.0.2.1"), node("192.0.2.2")]) == "192.0.2.1"
    assert rendezvous_address([node("192.0.2.1")]) == "127.0.0.1"


def test_a_node_on_loopback_among_real_ones_is_caught_before_launch():
    with pytest.raises(LaunchError, match=r"127\.0\.1\.1.*GLOO_SOCKET_IFNAME"):
        rendezvous_address([node("192.0.2.1"), node("127.0.1.1")])


@pytest.fixture
def project(tmp_path, monkeypatch):
    names = ["train.py", "pkg/main.py", "token.json", ".git/hook.py", "env/pyvenv.cfg", "env/lib/big.py"]
    for name in names:
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(name)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "project"


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (["train.py"], 2),
        (["-m", "train"], 2),
        (["-m", "pkg.main"], 2),
        (["-m", "installed"], 0),
        (["-c", "1"], 0),
    ],
)
def test_only_the_projects_python_files_are_shipped(project, arguments, files):
    shipment = working_dir.pack([sys.executable, *arguments], pytest.fail)
    assert sorted(shipment.files) == ["pkg/main.py", "train.py"][:files]


def test_a_node_that_has_the_files_runs_them_in_place(project):
    with working_dir.unpacked(working_dir.pack([sys.executable, "train.py", "x"], pytest.fail)) as (
        command,
        cwd,
    ):
        assert (command, cwd) == ([sys.executable, str(project / "train.py"), "x"], str(project))


def test_a_stale_copy_is_not_run_and_what_the_job_wrote_is_kept(project):
    shipment = working_dir.pack([sys.executable, "train.py"], pytest.fail)
    (project / "pkg/main.py").write_text("older")
    with working_dir.unpacked(shipment) as (command, _):
        folder = Path(command[1]).parent
        assert (folder / "pkg/main.py").read_text() == "pkg/main.py"
        (folder / "checkpoint.pt").touch()
    assert [path.name for path in folder.iterdir()] == ["checkpoint.pt"]


def test_a_module_runs_from_the_shipped_folder(project):
    shipment = working_dir.pack([sys.executable, "-m", "pkg.main"], pytest.fail)
    shutil.rmtree(project / "pkg")
    with working_dir.unpacked(shipment) as (command, cwd):
        assert command[1:] == ["-m", "pkg.main"] and Path(cwd, "pkg/main.py").exists()
    assert not Path(cwd).exists()


def test_from_a_folder_that_is_too_large_only_the_script_goes(project):
    with (project / "pkg/table.py").open("wb") as file:
        file.truncate(40 << 20)
    warnings = []
    assert list(working_dir.pack([sys.executable, "train.py"], warnings.append).files) == ["train.py"]
    assert "too large to ship" in warnings[0]
