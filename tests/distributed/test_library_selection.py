"""The collective library that a job's devices allow, and leaving a job whose library hangs."""

import subprocess
import sys

import pytest

from meshwright.devices import Device
from meshwright.distributed.library_selection import VARIABLE, Member, choose
from meshwright.errors import LaunchError


def gpu(uuid, **fields):
    return Device("cuda", 0, "0", "NVIDIA H100", uuid=uuid, **fields)


def npu(number, name="Ascend910B3"):
    return Device("ascend", 0, str(number), name)


def chosen(*devices, hosts="aa"):
    return choose([Member.of(device, host) for device, host in zip(devices, hosts, strict=True)])


@pytest.fixture(autouse=True)
def no_wish(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)


@pytest.mark.parametrize(
    ("devices", "hosts", "library"),
    [
        ([gpu("GPU-1"), gpu("GPU-2")], "aa", "nccl"),  # under Slurm, each is its task's GPU 0
        ([gpu(None), gpu(None)], "ab", "nccl"),
        ([gpu("MIG-1", slice_of=("0", "GPU-1"))], "a", "nccl"),
        ([npu(0), npu(1)], "aa", "hccl"),
        ([npu(0), npu(0)], "ab", "hccl"),
        ([Device("cpu", 0, "0", "CPU")] * 2, "aa", "gloo"),
    ],
)
def test_devices_of_their_own_use_their_own_library_in_silence(devices, hosts, library):
    choice = chosen(*devices, hosts=hosts)
    assert (choice.library, choice.through_host, choice.warning) == (library, False, "")


@pytest.mark.parametrize(
    ("devices", "hosts", "words"),
    [
        ([gpu("GPU-1")] * 2, "aa", "ranks 0 and 1 share one NVIDIA H100, which NCCL refuses. Give each"),
        ([gpu("GPU-1")] * 2, "ab", "share one"),  # two containers
        ([gpu("GPU-1"), gpu("MIG-2", slice_of=("1", "GPU-2"))], "aa", "rank 1 has a MIG slice"),
        ([npu(3), npu(3)], "aa", "share one Ascend910B3, which HCCL refuses"),
        ([gpu("GPU-1"), npu(0)], "ab", "Use devices of one kind"),
    ],
)
def test_others_go_through_the_host_and_say_why(devices, hosts, words):
    choice = chosen(*devices, hosts=hosts)
    assert (choice.library, choice.through_host) == ("gloo", True)
    assert "slow" in choice.warning and words in choice.warning


def test_ranks_reduce_only_the_dtypes_that_all_of_them_can():
    assert "bfloat16" in chosen(npu(0), npu(1)).dtypes
    for pair in ([npu(0), npu(1, "Ascend NPU")], [npu(0, "Ascend NPU"), npu(1)]):
        assert chosen(*pair).dtypes == {"int8", "int32", "float16", "float32"}


def test_the_variable_overrides_the_choice(monkeypatch):
    unset = Member.of(npu(0), "a")
    monkeypatch.setenv(VARIABLE, "hccl")
    assert chosen(npu(0), npu(0)).library == "hccl"
    with pytest.raises(LaunchError, match="differs between the ranks"):
        choose([unset, Member.of(npu(1), "a")])
    with pytest.raises(LaunchError, match="set it to nccl or gloo"):
        chosen(gpu("GPU-1"), gpu("GPU-2"))
    monkeypatch.setenv(VARIABLE, "gloo")
    assert chosen(npu(0), npu(1)).through_host and not chosen(npu(0), npu(1)).warning


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(("ending", "code"), [("raise ValueError('failed')", 1), ("raise SystemExit(3)", 3)])
def test_a_library_that_hangs_at_exit_does_not_hold_the_rank(ending, code):
    script = f"""if True:
        import time, torch, torch.distributed as dist
        from meshwright.distributed import shutdown
        shutdown.SECONDS, shutdown.SECONDS_AFTER_FAILURE = (600, 1) if {code} == 1 else (1, 600)
        dist.is_initialized = lambda: True
        dist.destroy_process_group = lambda: (print("destroying", flush=True), time.sleep(600))
        shutdown.leave_at_exit(torch.device("cpu"), 2, may_hang=True)
        {ending}
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (code, "destroying\n"), done.stderr
