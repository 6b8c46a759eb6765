"""Put each device to work in a child process, then all of them together."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

from meshwright.devices import Device, cpu_budget, supports_bfloat16, vendor
from meshwright.devices.ascend.chips import is_first_generation
from meshwright.devices.process import mask_in_force
from meshwright.diagnose.scan import scan_text
from meshwright.diagnose.summary import signal_name
from meshwright.doctor.protocol import WrongResult, heard
from meshwright.doctor.result import Check, diagnosed
from meshwright.launch.supervisor import TIMED_OUT
from meshwright.support.child_processes import ChildProcesses, Command, Ended, side_by_side

_PYTHON = (sys.executable, "-P", "-m")
_TEARDOWN_SECONDS = 20
_WHERE_TO_LOOK = {
    "ascend": "Check it in `npu-smi info`, and read the newest file in ~/ascend/log/debug/plog.",
    "cuda": "Check it in `nvidia-smi`, and look for Xid errors in dmesg.",
    "cpu": "Check that `python -c 'import torch'` works, and reinstall torch if it does not.",
}
_SLOW = "If the machine is only slow, raise --timeout."


def exercise(devices: Sequence[Device], through: str, seconds: float) -> Iterator[Check]:
    """One check for each device. `through` is `torch` or `AscendCL`."""
    module = "meshwright.doctor." + ("torch_worker" if through == "torch" else "acl_worker")
    commands = []
    for device in devices:
        index, env = device.index, {}
        if device.slice_of:  # a process sees only one MIG slice
            index, env = 0, {mask_in_force(vendor(device.kind), os.environ)[1]: device.uuid or device.label}
        dtypes = ["float32", *["bfloat16"] * supports_bfloat16(device)] if through == "torch" else []
        commands.append(Command([*_PYTHON, module, device.kind, str(index), str(seconds), *dtypes], env))
    at_once = max(2, min(8, cpu_budget()))
    endings = side_by_side(lambda children, command: children.run(command, seconds), commands, at_once)
    for device, ended in zip(devices, endings, strict=True):
        yield _verdict(f"{device} through {through}", device, ended, seconds)


def _verdict(subject: str, device: Device, ended: Ended, seconds: float) -> Check:
    fields = heard(ended.stdout)
    step = fields.get("step", "starting Python")
    look = _WHERE_TO_LOOK.get(device.kind, "Check it with its vendor's tool, and read dmesg.")
    if "result" in fields:
        return Check(subject, "ok", f"{device.name}: {fields['result']}")
    if fields.get("kind") == WrongResult.__name__:
        remedy = f"Do not use this device: it gives wrong results without an error. {look}"
        return Check(subject, "failed", f"While {step}: {fields['error']}.", remedy)
    if "error" in fields:
        return diagnosed(subject, "failed", f"While {step}: {fields['error'][:1000]}", ended.stderr, look)
    if ended.code is None:
        stuck = "" if device.kind == "cpu" else "The driver may be stuck. "
        return Check(
            subject, "failed", f"No answer in {seconds:g} s, while {step}.", f"{stuck}{look} {_SLOW}"
        )
    ending = f"was killed by {signal_name(-ended.code)}" if ended.code < 0 else f"exited with {ended.code}"
    words = "".join(f"\n{line[:300]}" for line in ended.stderr.strip().splitlines()[-3:])
    return diagnosed(subject, "failed", f"While {step}, the process {ending}.{words}", ended.stderr, look)


def _hccl_group(devices: Sequence[Device]) -> Sequence[Device]:
    """First-generation chips form groups of 8, or of 2 or 4 within one half of a server."""
    if not is_first_generation(devices[0]) or len(devices) == 8:
        return devices
    half = max(([each for each in devices if int(each.physical_id) // 4 == n] for n in (0, 1)), key=len)
    return half if len(half) == 4 else half[:2]


def collective(kind: str, devices: Sequence[Device], seconds: float) -> Check:
    """Across the devices that work; on the CPU, across two ranks."""
    subject, flags = f"{kind} collective", ["-n", "2"]
    if kind != "cpu":
        whole = [device for device in devices if not device.slice_of]
        if len(whole) > 1:  # one MIG slice among them would keep their own library from being tried
            devices = _hccl_group(whole) if kind == "ascend" else whole
        if len(devices) < 2 or vendor(kind).collectives is None:
            return Check(subject, "skipped", "It needs two working devices that can form a group.")
        flags = ["--devices", ",".join(device.label for device in devices)]
    ranks = "2 ranks" if kind == "cpu" else ", ".join(map(str, devices))

    # A cluster's presets would have this job wait for other machines.
    env = {name: "" for name in os.environ if name.startswith("PET_") or name == "PYTHON_EXEC"}
    with tempfile.TemporaryDirectory() as logs:
        flags += ["--standalone", "--device", kind, "--timeout", str(seconds), "--log-dir", logs]
        launch = [*_PYTHON, "meshwright", "launch", *flags, "--no-python"]
        command = Command([*launch, *_PYTHON, "meshwright.doctor.collective_worker"], env)
        ended = ChildProcesses().run(command, seconds + _TEARDOWN_SECONDS)
    if ended.code == 0 and "result" in (fields := heard(ended.stdout)):
        detail = f"Collectives in {fields['dtypes']} across {ranks}, through {fields['result']}"
        return (
            Check(subject, "warning", detail, fields["slow"])
            if fields["slow"]
            else Check(subject, "ok", detail)
        )

    advice = {
        "cuda": "Run with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, turn off PCIe ACS or the IOMMU.",
        "ascend": "Check the links with `npu-smi info -t topo`, and HCCL_SOCKET_IFNAME.",
    }.get(kind, "Check that the loopback interface is up, and unset GLOO_SOCKET_IFNAME.")
    if ended.code in (None, TIMED_OUT):
        return Check(subject, "failed", f"No answer from {ranks} in {seconds:g} s.", f"{advice} {_SLOW}")
    findings = scan_text(ended.stderr)
    words = findings[0].quotes[0] if findings else (ended.stderr.strip().splitlines() or ["no output"])[-1]
    return diagnosed(subject, "failed", f"Across {ranks}: {words}", ended.stderr, advice)
