"""`meshwright doctor`: for real on the CPU, and on stand-ins for the rest."""

import json
import subprocess
from pathlib import Path

import pytest

from meshwright.devices import Device, vendor
from meshwright.doctor import device_checks, versions
from meshwright.doctor.checks import examine
from meshwright.doctor.machine import shared_memory_check
from meshwright.support.child_processes import ChildProcesses, Ended
from tests.devices.machine import MESHWRIGHT


def checks(kind, seconds=60):
    return {check.subject: check for check in examine(kind, seconds)}


@pytest.fixture
def ascend(machine):
    machine.library("libascendcl.so", "ascendcl.c")
    machine.device_files("davinci", [4, 5])
    return machine


def test_a_cpu_host(machine):
    machine.write("/dev/shm/there")
    machine.set(PET_NNODES=4, RANK=3, WORLD_SIZE=8)  # as in a shell on a cluster
    done = subprocess.run([*MESHWRIGHT, "doctor", "--json"], capture_output=True, text=True, timeout=280)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True), report
    found = {check["subject"]: check for check in report["checks"]}
    assert [found[name]["status"] for name in ("cpu:0 through torch", "cpu collective")] == ["ok", "ok"]
    assert "gloo" in found["cpu collective"]["detail"]


def test_the_command_shows_each_failure_with_its_remedy(ascend):
    ascend.set(ACL_FAULT="aclrtSetDevice=507033@1")
    done = subprocess.run([*MESHWRIGHT, "doctor", "--device", "ascend"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    for words in (
        "ok       ascend:0 through AscendCL: Ascend910B3: copies, a stream and a callback",
        "failed   ascend:1 through AscendCL: While opening it: aclrtSetDevice gave error 507033",
        "aclrtSetDevice failed\n         Remedy: The NPU would not open",
        "Remedy: Run pip install 'torch-npu==",
        "--device /dev/davinci_manager",
    ):
        assert words in done.stdout


def test_wrong_bytes_and_a_crash_are_each_put_down_to_a_device_and_a_step(ascend):
    ascend.set(ACL_FAULT="corrupt@0,aclrtLaunchCallback=crash@1")
    found = checks("ascend")
    first, second = (found[f"ascend:{index} through AscendCL"] for index in (0, 1))
    assert "not those that were sent" in first.detail and first.remedy.startswith("Do not use")
    assert "with a callback, the process was killed by SIGABRT" in second.detail and second.remedy
    assert str(ascend.lib) not in Path("/proc/self/maps").read_text()


def test_a_hang_ends_at_the_time_limit(ascend):
    ascend.set(ACL_FAULT="aclrtMemcpy=hang")
    [check] = device_checks.exercise([Device("ascend", 0, "4", "Ascend910B3")], "AscendCL", 1)
    assert check.status == "failed" and check.detail.startswith("No answer in 1 s, while")


def test_only_visible_devices_are_tried_and_a_wrong_mask_is_corrected(ascend):
    ascend.set(ASCEND_RT_VISIBLE_DEVICES="1", ACL_FAULT="aclrtMalloc=207001@0")
    found = checks("ascend")
    assert "61.0 GiB" in found["ascend:0 through AscendCL"].detail and "1 of 2" in found["ascend mask"].detail
    ascend.set(ASCEND_RT_VISIBLE_DEVICES="4,5")
    mask = checks("ascend")["ascend mask"]
    assert mask.status == "failed" and mask.remedy.endswith("Try ASCEND_RT_VISIBLE_DEVICES=0,1")


def test_npus_without_cann_or_held_by_another_container(machine):
    machine.device_files("davinci", [0])
    machine.program("npu-smi", "echo 'dcmi module initialize failed. ret is -8020'; exit 1")
    found = checks("ascend")
    assert found["CANN"].status == "failed" and "set_env.sh" in found["CANN"].remedy
    assert "Another container" in found["ascend detection"].remedy


def test_gpus_with_a_cpu_build_of_torch(machine, monkeypatch):
    machine.nvidia(2)
    monkeypatch.setattr(versions, "_torch_build", dict)
    found = checks("cuda")
    assert found["torch for cuda"].status == "failed" and "CUDA build" in found["torch for cuda"].remedy
    assert found["cuda through torch"].status == "skipped"


@pytest.mark.parametrize(
    ("torch", "torch_npu", "build", "status", "words"),
    [
        ("2.13.0+cpu", "2.13.0.post2", {}, "ok", "pairs with"),
        ("2.13.0", "2.13.0rc1", {}, "ok", "pairs with"),
        ("2.13.0+cpu", "2.1.0.post13", {}, "failed", "torch-npu==2.13.0.*"),
        ("2.13.1", "2.13.0", {}, "failed", "torch-npu==2.13.1.*"),
        ("2.13.0", "2.13.0", {"cuda": "12.8"}, "failed", "whl/cpu"),
    ],
)
def test_torch_against_torch_npu(monkeypatch, torch, torch_npu, build, status, words):
    monkeypatch.setattr(versions, "_installed", {"torch": torch, "torch_npu": torch_npu}.get)
    monkeypatch.setattr(versions, "_torch_build", lambda: build)
    check = versions.package_check(vendor("ascend"))
    assert check.status == status and words in (check.remedy or check.detail)


@pytest.mark.parametrize(("cann", "status"), [("8.2.RC1", "warning"), ("9.1.0", "ok")])
def test_cann_against_torch_npu(machine, monkeypatch, cann, status):
    machine.write("/usr/local/Ascend/cann/lib64/libascendcl.so")
    machine.write(
        "/usr/local/Ascend/cann/aarch64-linux/ascend_toolkit_install.info", f"a=1\nversion={cann}\n"
    )
    monkeypatch.setattr(versions, "_installed", {"torch_npu": "2.9.0.post6"}.get)
    assert versions.cann_check().status == status


@pytest.mark.parametrize(("kib", "status"), [(1024, "failed"), (65536, "warning")])
def test_small_shared_memory(machine, kib, status):
    machine.write("/dev/shm/there")
    machine.write("/proc/mounts", f"shm /dev/shm tmpfs rw,size={kib}k 0 0\n")
    check = shared_memory_check(2)
    assert check.status == status and "--shm-size" in check.remedy


@pytest.mark.parametrize(
    ("ended", "words"),
    [
        (Ended(124, "", ""), "npu-smi info -t topo"),
        (Ended(1, "", "[rank 0 a] EI0006: timeout\n[rank 1 a] EJ0001: it failed\n"), "An earlier job"),
    ],
)
def test_a_failed_collective_on_first_generation_chips(monkeypatch, ended, words):
    commands = []
    monkeypatch.setattr(ChildProcesses, "run", lambda _, command, seconds: commands.append(command) or ended)
    devices = [Device("ascend", n, str(n), "Ascend910B") for n in (2, 4, 5, 7)]
    check = device_checks.collective("ascend", devices, 5)
    assert check.status == "failed" and words in check.remedy
    assert "--devices 4,5 " in " ".join(commands[0].words)
