"""From codes and logs to causes. The logs are written for these tests, in the vendors' shapes."""

import gzip
import io
import json
import re
import tracemalloc
from pathlib import Path

import pytest

from meshwright.cli import main
from meshwright.devices.ascend.codes import acl_codes, hccl_codes
from meshwright.diagnose import catalogue, reading
from meshwright.diagnose.codes import look_up
from meshwright.diagnose.scan import Scan, scan_text

DATA = Path(__file__).parents[3] / "shared/data"
TIME = "2025-11-18-09:33:13.673.064"
JOB = """\
[rank0]: step 207001 loss 0.5
[rank0]: Traceback (most recent call last):
[rank2]: Traceback (most recent call last):
[rank0]:   File "train.py", line 9, in <module>
[rank0]: RuntimeError: ACL stream synchronize failed, error code:507018
[rank2]: RuntimeError: ACL stream synchronize failed, error code:507018
[rank0]: EI0002: [PID: 40] 2025-11-18-10:03:49.000.001 The wait timed out.
[rank2]: EI0002: [PID: 42] 2025-11-18-10:03:49.000.002 The wait timed out.
[rank1]: RuntimeError: NPU function error: aclrtMalloc, error code is 207001
[rank0]: EE1001: [PID: 40] 2025-11-18-10:03:49.000.009 The argument is invalid.
[rank1]: [ERROR] 2025-11-18-09:33:13 (PID:41, Device:1, RankID:1) ERR00100 PTA call acl api failed
[rank1]: EL0004: [PID: 41] 2025-11-18-09:33:13.673.064 Failed to allocate memory.
[rank1]:         Possible Cause: Too little is free.
[rank1]:         Solution: Close other programs.
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
"""
SLURM = "slurmstepd: error: *** JOB 12 ON box1 CANCELLED AT 2025-04-20T09:09:37"
XID = "[81.5] NVRM: Xid (PCI:0000:3b:00): "
EXAMPLES = {
    "cann-missing": "ImportError: libhccl.so: cannot open shared object file: No such file or directory",
    "ascend-driver-missing": "OSError: libascend_hal.so: cannot open shared object file",
    "torch-npu-missing": "ModuleNotFoundError: No module named 'torch_npu'",
    "torch-npu-mismatch": "ImportError: /x/torch_npu/lib/libtorch_npu.so: undefined symbol: _ZN2at",
    "two-accelerators": "RuntimeError: Two accelerators cannot be used at the same time in PyTorch",
    "operator-compiler": "RuntimeError: NPU function error: AclSetCompileopt(x, y), error code is 500001",
    "ascend-mask": f"RuntimeError: aclrtSetDevice, error code is 107001\nEE1001: [PID: 4] {TIME} Invalid.",
    "npu-held": "dcmi module initialize failed. ret is -8020",
    "npu-memory": "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 72.00 MiB",
    "kernels-package": "EZ9999: Inner Error!\nEZ9999  Parse dynamic kernel config fail.",
    "npu-bfloat16": "RuntimeError: aclnnCast failed, detail:EZ1001: x not implemented for DT_BFLOAT16",
    "operator-argument": "EZ1001: x not implemented for DT_DOUBLE, should be in support list [DT_BFLOAT16,]",
    "operator-missing": "EZ3003: No supported Ops kernel and engine are found",
    "opp-path": "aclInit failed, ret = 148049",
    "npu-streams": f"[PID: 42] {TIME} Resource_Error(EL0009): No streams.",
    "hccl-wait": "EI0002: It timed out",
    "hccl-connect": "RuntimeError: HCCL function error: HcclCommInitRootInfo(n), error code is 11",
    "hccl-transfer": "[ERROR] HCCL(36,python): [op_base.cc:974]errNo[0x0000000005000015] it failed",
    "hccl-arguments": "EI0005: The arguments are inconsistent",
    "rank-table": "EI0014: The ranktable is invalid",
    "earlier-job": "RuntimeError: HCCL error in: x.cpp:64\nEJ0001: Failed to initialize the HCCP process",
    "hccl-port": "EJ0003: Failed to bind the IP port",
    "npu-would-not-open": "RuntimeError: SetDevice, error code is 507033",
    "npu-permission": "open failed: ACL_ERROR_RT_NO_PERMISSION",
    "npu-kernel-fault": "rtStreamSynchronize execute failed, runtime result = 507035",
    "npu-hardware": "sync failed, retCode=507054",
    "npu-timeout": "RuntimeError: ACL stream synchronize failed, error code:107020",
    "compiler-orphaned": "[ERROR] TBE Subprocess[task_distribute] raise error[], main process disappeared!",
    "runtime-argument": "EE1001: The argument is invalid",
    "idle-or-repeated": "aclInit returned 100002",
    "gpu-memory": "RuntimeError: NCCL\nncclUnhandledCudaError:\nLast error:\nCuda failure 2 'out of memory'",
    "device-assert": "Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n` failed.",
    "illegal-access": "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
    "device-ordinal": "RuntimeError: CUDA error: invalid device ordinal",
    "no-gpu": "RuntimeError: No CUDA GPUs are available",
    "cpu-build": "AssertionError: Torch not compiled with CUDA enabled",
    "driver-too-old": "CUDA driver version is insufficient for CUDA runtime version",
    "driver-mismatch": "Failed to initialize NVML: Driver/library version mismatch",
    "fabric-manager": "RuntimeError: cudaGetDeviceCount() failed. Error 802: system not yet initialized",
    "no-kernel-image": "CUDA error: no kernel image is available for execution on the device",
    "gpu-busy": "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    "gpu-hardware": "CUDA error: uncorrectable ECC error encountered",
    "gpu-lost": "Unable to determine the device handle for GPU0000:25:00.0: Unknown Error",
    "gpu-firmware": f"{XID}119, pid=7, name=python, Timeout after 6s of waiting for RPC response",
    "xid-kernel": f"{XID}31, pid=7, name=python, Ch 00000008, MMU Fault",
    "xid-cleanup": f"{XID}45, pid=7, name=python, Ch 00000010",
    "xid": f"{XID}32, pid=7, Channel ID 00000008",
    "nvml": "Failed to initialize NVML: Unknown Error",
    "nvml-allocator": 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "Allocator.cpp":9',
    "nccl-error": "torch.distributed.DistBackendError: NCCL error in: a.cpp:1, NCCL version 2.18.3",
    "nccl-warning": "a:1:1 [0] net_ib.cc:9 NCCL WARN NET/IB : a thing that nobody foresaw",
    "no-route": "a:1:1 [6] socket.cc:5 NCCL WARN socketPollConnect: to 192.0.2.4<5> 113(No route to host)",
    "time-limit": f"{SLURM} DUE TO TIME LIMIT ***",
    "preempted": f"{SLURM} DUE TO PREEMPTION ***",
    "node-failure": f"{SLURM} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***",
    "requeued": f"{SLURM} DUE TO JOB REQUEUE ***",
    "cancelled": f"{SLURM} ***",
    "memory-limit": "=>> PBS: job killed: vmem 1234000 exceeded limit 1048576",
    "evicted": "Reason:   Evicted\nMessage:  The node was low on resource: ephemeral-storage.",
    "forked": "RuntimeError: Cannot re-initialize NPU in forked subprocess.",
    "cuda-start": "RuntimeError: CUDA error: initialization error",
    "cuda-argument": "RuntimeError: CUDA error: invalid configuration argument",
    "cuda-library": "RuntimeError: CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate`",
    "duplicate-gpu": "DistBackendError: NCCL\nncclInvalidUsage: x\nLast error:\nDuplicate GPU detected : 0",
    "nccl-peer-access": "a:1:1 [0] p2p.cc:2 NCCL WARN Cuda failure 217 'peer access is not supported'",
    "nccl-interface": "a:1:1 [0] bootstrap.cc:45 NCCL WARN Bootstrap : no socket interface found",
    "nccl-infiniband": "a:1:1 [0] ibvwrap.cc:2 NCCL WARN Call to ibv_reg_mr failed",
    "nccl-watchdog": "[E421 02:05:38.7 P.cpp:616] [Rank 1] Watchdog caught collective operation timeout",
    "nccl-remote": "DistBackendError: NCCL\nncclSystemError:\nLast error:\nConnection closed by remote peer",
    "nccl-cuda": "RuntimeError: NCCL Error 1: unhandled cuda error",
    "nccl-system": "RuntimeError: NCCL Error 2: unhandled system error",
    "nccl-internal": "ncclInternalError: Internal check failed.",
    "nccl-usage": "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
    "peer-gone": "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1",
    "rank-error": "meshwright.errors.RankError: Rank 1 is gone.",
    "peer-late": "RuntimeError: Timed out waiting 1800000ms for recv operation to complete",
    "rendezvous": "DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined.",
    "gloo-mesh": "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error",
    "gloo-interface": "RuntimeError: [enforce fail at gloo/device.cc:83] Unable to find address for: eth9",
    "collective-mismatch": "  what():  [enforce fail] op.preamble.length <= op.nbytes. 8 vs 4",
    "port-taken": "torch.distributed.DistNetworkError: The server socket has failed to listen: EADDRINUSE",
    "no-launcher": "ValueError: environment variable RANK expected, but not set",
    "no-process-group": "ValueError: Default process group has not been initialized",
    "shared-memory": "Error while creating shared memory segment /dev/shm/nccl-x: No space left on device",
    "host-memory": "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.0",
    "killed": "run.sh: line 3: 4242 Killed                  python train.py",
    "crashed": "Fatal Python error: Segmentation fault",
    "open-files": "OSError: [Errno 24] Too many open files",
    "disk-full": "OSError: [Errno 28] No space left on device",
    "aborted": "  exitcode  : -6 (pid: 7)",
    "stopped": "KeyboardInterrupt",
    "launcher-report": "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
}


@pytest.fixture
def explain(monkeypatch, capsys):
    def run(*words, code=0):
        monkeypatch.setattr("sys.argv", ["meshwright", "explain", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == code
        return capsys.readouterr()[code != 0]

    return run


def scanned(data):
    scan = Scan()
    scan.read(io.BufferedReader(io.BytesIO(data)), "")
    return scan


def outline(findings):
    return [(f.standing, f.failure.key if f.failure else f.exception, sorted(f.ranks)) for f in findings]


@pytest.mark.skipif(not DATA.is_dir(), reason="the reference tables are not part of the repository")
@pytest.mark.parametrize("table", ["acl_error_codes.tsv", "hccl_result_codes.tsv"])
def test_every_reference_code_is_known_by_number_and_by_name(table):
    for row in (DATA / table).read_text().splitlines()[1:]:
        number, name, meaning = row.split("\t")
        for word in (number, name, name.lower()):
            assert (name, meaning) in [(code.name, code.meaning) for code in look_up(word)]


def test_every_code_is_found_in_a_log():
    lines = {f"NPU function error: f(), error code is {n}": s for n, s in acl_codes().items() if n}
    lines |= {f"HCCL function error: f(), error code is {n}": s for n, s in hccl_codes().items() if n}
    assert acl_codes() and hccl_codes()
    for line, status in lines.items():
        assert [code.name for code in scan_text(line)[0].codes.values()] == [status.name]


@pytest.mark.parametrize("failure", catalogue.failures(), ids=lambda failure: failure.key)
def test_every_known_failure_is_recognised_behind_a_prefix(failure):
    text = "".join(f"[rank3]: {line}\n" for line in EXAMPLES[failure.key].splitlines())
    for log, rank in ((text, 3), (EXAMPLES[failure.key], None)):
        [finding] = scan_text(log)
        assert finding.failure is failure and (rank is None or finding.rank == rank)
    assert all(failure in [code.failure for code in look_up(name)] for name in failure.names)


def test_every_pattern_opens_with_text_to_search_for_and_looks_only_so_far():
    assert list(catalogue.phrases())
    assert [
        phrase for phrase in catalogue.phrases() if re.search(r"(?<!\\)\.[*+]", phrase.pattern.pattern)
    ] == []
    assert [phrase for phrase in catalogue.phrases() if len(phrase.opening) < 3] == []


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("EZ9999: Inner Error!\nEZ9999  the real text", "EZ9999"),
        (f"EZ9999: Inner Error!\nEZ9999: {TIME} the real text", "EZ9999"),
        (f"EE1001: [PID: 42] {TIME} the real text", "EE1001"),
        (f"[PID: 42] {TIME} Resource_Error(EL0009): the real text", "EL0009"),
        (f"E19999: Internal error!\nE19999[PID: 42] {TIME} Inner(E19999): the real text", "E19999"),
        (
            "EH9999: Inner Error!\n  TraceBack (most recent call last):\n  the real text[FUNC:f][LINE:1]",
            "EH9999",
        ),
        ("EK0123: the real text", "EK0123"),
    ],
)
def test_the_shapes_of_canns_messages(text, label):
    for prefix in ("", "(Worker pid=7) ERROR 08-26 04:05:22 [x.py:5] "):
        [finding] = scan_text("".join(f"{prefix}{line}\n" for line in text.splitlines()))
        assert (list(finding.codes), finding.standing) == ([label], "cause")
        assert "the real text" in finding.quotes[-1]


@pytest.mark.parametrize(
    "line",
    [
        "step 507033 | loss 0.107001 | tokens 207001 | pid 500001 | val_error: 0.2",
        "result = 100000, status: 200000 items, error 0.507033",
        '    raise RuntimeError("CUDA out of memory")',
        "    except torch.OutOfMemoryError:",
        '    if "CUDA out of memory" in str(e):',
        "commit E12345 on port 29500-8005, lr 1e-8005, W1234 killed 3 birds",
        "loaded /usr/local/Ascend/cann/lib64/libhccl.so; HCCL_EXEC_TIMEOUT=1836, hccl init ret=0",
        "evicted 3 blocks from the cache; preempted 2 requests; time limit 4h; no NCCL errors",
        "vacuum up to xid 7912, dioxid 79, will initialize NVML",
        "training on the npu with 100000 samples",
        "epoch 3 MeanSquaredError: 0.31 MeanAbsoluteError: 0.2",
    ],
)
def test_innocent_lines(line):
    assert scan_text(line) == []


def test_the_first_cause_goes_ahead_of_its_consequences():
    findings = scan_text(JOB)
    assert outline(findings) == [
        ("cause", "npu-memory", [1]),
        ("consequence", "hccl-wait", [0, 2]),
        ("consequence", "launcher-report", []),
    ]
    assert (findings[0].line, list(findings[0].codes)) == (9, ["207001", "ERR00100", "EL0004"])
    assert findings[0].quotes[-1].endswith("Solution: Close other programs.")


@pytest.mark.parametrize(
    "tag", ["[rank{}]: ", "[rank {} node] ", "{}: ", "[default{}]:", "[1,{}]<stderr>:", ""]
)
def test_any_exception_can_be_the_cause(tag):
    lines = [(0, EXAMPLES["peer-gone"]), (1, "Traceback (most recent call last):"), (1, '  File "a", line 1')]
    lines += [(1, "    check()"), (1, "data.BadShard: 7"), (2, EXAMPLES["nccl-remote"].splitlines()[-1])]
    first, *rest = scan_text("".join(f"{tag.format(rank)}{text}\n" for rank, text in lines))
    assert (first.exception, first.failure, first.rank) == ("data.BadShard", None, 1 if tag else None)
    assert [each.standing for each in rest] == ["consequence"] * 2


@pytest.mark.parametrize(
    ("victim", "culprit", "ranks"),
    [
        ("[default0]:[rank8]: ", "[default0]:[rank0]: ", [0, 8]),
        ("0: [rank3]: ", "0: [rank5]: ", [5, 3]),
        ("(Worker_TP0 pid=10) ", "(Worker_TP0 pid=11) ", [0, 0]),
        ("(Actor pid=10, ip=10.0.0.1) ", "(Actor pid=10, ip=10.0.0.2) ", [None, None]),
    ],
)
def test_processes_that_share_a_tag_are_told_apart(victim, culprit, ranks):
    found = scan_text(f"{victim}{EXAMPLES['peer-gone']}\n{culprit}ValueError: bad data\n")
    assert [(f.standing, f.rank) for f in found] == list(zip(("cause", "consequence"), ranks, strict=True))


def test_a_message_goes_on_without_torchs_tag():
    log = "[default1]:[rank9]: RuntimeError: ACL stream synchronize failed, error code:507018\n"
    log += "[default0]:[rank8]: ValueError: bad data\n[default1]:EI0002: It timed out\n"
    assert outline(scan_text(log)) == [("cause", "ValueError", [8]), ("consequence", "hccl-wait", [9])]


@pytest.mark.parametrize(
    ("line", "standing", "labels"),
    [
        ("RuntimeError: Connection reset by peer", "consequence", []),
        ("RuntimeError: Socket Timeout", "consequence", []),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "cause", []),
        ("ValueError: Caught ValueError in DataLoader worker 3.", "cause", []),
        ("AssertionError: 0.25 != 0.5", "cause", []),
        ("SizeError: 0.5 is too small", "cause", []),
        ("[W socket.cpp:601] [c10d] The client socket has failed to connect to [a]:1", "warning", []),
        (f"[ERROR] RUNTIME(1,python):{TIME} copy failed, retCode=100000", "cause", ["100000"]),
        (r'{"log": "it failed\nEL0004: No memory.\n"}', "cause", ["EL0004"]),
    ],
)
def test_lines_that_are_easily_misread(line, standing, labels):
    [finding] = scan_text(line)
    assert (finding.standing, list(finding.codes), finding.rank) == (standing, labels, None)


def test_a_kill_that_is_reported_last_is_still_the_cause():
    log = f"[rank0]: {EXAMPLES['peer-gone']}\n[rank0]: KeyError: 'while cleaning up'\n"
    log += "E0421 02:05:38.7 7 api.py:8] failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python\n"
    assert outline(scan_text(log)) == [
        ("cause", "killed", [1]),
        ("consequence", "peer-gone", [0]),
        ("consequence", "KeyError", [0]),
    ]


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("=>> PBS: job killed: walltime 3650 exceeded limit 3600", "time-limit"),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time limit.", "time-limit"),
        ("Message:  Pod was active on the node longer than the specified deadline", "time-limit"),
        ("Warning  DeadlineExceeded  job/train  Job was active longer than specified deadline", "time-limit"),
        ("TERM_PREEMPT: job killed after preemption.", "preempted"),
        ("Normal  Preempted  pod/train-0  Preempted by pod 4f8c on node box1", "preempted"),
        ("Message:  Pod was terminated in response to imminent node shutdown.", "node-failure"),
        ("srun: error: Node failure on box1", "node-failure"),
        ("TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.", "memory-limit"),
        ("srun: error: box1: task 3: Out Of Memory", "memory-limit"),
        ("srun: error: box1: task 3: Killed  ", "killed"),
        ("train-0   0/1   Evicted   0   4h", "evicted"),
        ("TERM_OWNER: job killed by owner.", "cancelled"),
        (f"{XID}79, pid=7, GPU has fallen off the bus.", "gpu-lost"),
        (f"{XID}48, pid=7, a double bit error", "gpu-hardware"),
        ("pynvml.NVMLError_GpuIsLost: GPU is lost", "gpu-lost"),
        ("RuntimeError: NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED", "nvml"),
    ],
)
def test_schedulers_and_drivers(line, key):
    assert outline(scan_text(line)) == [("cause", key, [])]


def test_what_a_failure_leads_to_is_in_the_catalogue():
    keys = {failure.key for failure in catalogue.failures()}
    assert set() < {key for failure in catalogue.failures() for key in failure.leads_to} <= keys


LINES = EXAMPLES | {
    "RuntimeError": "RuntimeError: something of the program's own",
    "nvml-warning": "torch/cuda/__init__.py:546: UserWarning: Can't initialize NVML",
    "killed-early": "E0420 07:00:00.7 7 api.py:8] failed (exitcode: -9) local_rank: 1 (pid: 9)",
    "refused": "a:1:1 [0] socket.cc:5 NCCL WARN socketStartConnect: to 192.0.2.4 failed : Connection refused",
    "steps": "step 1\n" * 600,
}


@pytest.mark.parametrize(
    ("log", "causes", "consequences", "warnings"),
    [
        ("time-limit stopped RuntimeError killed", "time-limit", "stopped RuntimeError killed", ""),
        ("RuntimeError time-limit", "RuntimeError time-limit", "", ""),
        ("killed-early time-limit", "killed time-limit", "", ""),
        ("killed memory-limit", "memory-limit", "killed", ""),
        ("killed host-memory cancelled", "host-memory", "killed cancelled", ""),
        ("cancelled RuntimeError", "RuntimeError", "cancelled", ""),
        ("cancelled killed", "cancelled", "killed", ""),
        ("requeued preempted", "preempted", "requeued", ""),
        ("illegal-access nccl-watchdog gpu-lost", "gpu-lost", "illegal-access nccl-watchdog", ""),
        ("xid-kernel device-assert", "device-assert", "xid-kernel", ""),
        ("no-route nccl-system", "no-route", "nccl-system", ""),
        ("nccl-infiniband nccl-system", "nccl-infiniband", "nccl-system", ""),
        ("nccl-warning nccl-system", "nccl-warning", "nccl-system", ""),
        ("nccl-warning nccl-system time-limit", "nccl-warning time-limit", "nccl-system", ""),
        ("nccl-warning nccl-watchdog", "nccl-warning", "nccl-watchdog", ""),
        ("nccl-warning steps nccl-system", "nccl-system", "", "nccl-warning"),
        ("nccl-warning nccl-watchdog RuntimeError", "RuntimeError", "nccl-watchdog", "nccl-warning"),
        ("refused nccl-warning nccl-system", "", "nccl-remote nccl-system", "nccl-warning"),
        ("nccl-system steps refused", "nccl-system", "nccl-remote", ""),
        ("nvml-warning no-gpu", "nvml", "no-gpu", ""),
        ("nvml-warning RuntimeError", "RuntimeError", "", "nvml"),
    ],
)
def test_a_cause_ranks_above_what_follows_from_it(log, causes, consequences, warnings):
    found = outline(scan_text("\n".join(LINES[key] for key in log.split())))
    expected = {"cause": causes, "consequence": consequences, "warning": warnings}
    assert [each[:2] for each in found] == [(s, key) for s, keys in expected.items() for key in keys.split()]


def test_each_unknown_warning_of_nccl_is_kept_once():
    lines = [
        f"a:1:{n} [0] x.cc:9 NCCL WARN {words} {n}" for n in range(3) for words in ("odd port", "odd key")
    ]
    found = scan_text(("\n" * 9).join(lines))
    assert [(each.quotes, each.count) for each in found] == [([lines[0]], 3), ([lines[1]], 3)]


@pytest.mark.parametrize("tag", ["", "[rank1]: "])
def test_the_warning_that_torch_repeats_is_quoted(tag):
    lines = [EXAMPLES["nccl-error"], "ncclSystemError: A call failed.", "Last error:", "odd port", "step 2"]
    [finding] = scan_text("".join(f"{tag}{line}\n" for line in lines))
    assert (finding.failure.key, finding.quotes[-1]) == ("nccl-system", f"{tag}odd port")


def test_a_flood_of_one_xid_hides_no_other():
    found = scan_text(f"{XID}13, pid=7\n" * 300 + f"{XID}48, pid=7\n")
    assert outline(found) == [("cause", "gpu-hardware", []), ("consequence", "xid-kernel", [])]


def test_a_warning_is_not_the_cause():
    log = "WARNING: CUDA out of memory, trying a smaller batch\nW11001: slow operator\nValueError: bad\n"
    assert [(f.standing, f.line) for f in scan_text(log)] == [("cause", 3), ("warning", 1), ("warning", 2)]


def test_joined_logs_go_by_their_times(explain, tmp_path):
    (tmp_path / "rank-2.log").write_text("2025-01-01 00:00:01,5 ERROR ValueError: later\n")
    (tmp_path / "rank-10.log").write_text("x\nEL0009: [PID: 1] 2024-12-31-23:59:59.000.001 no streams\n")
    assert explain(tmp_path).startswith(f"First cause (rank 10, {tmp_path}/rank-10.log:2):")


@pytest.mark.parametrize("block_bytes", [256, 1 << 20])
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("loss", "损失").encode("gbk"),
        lambda text: text.replace("207", "\x1b[31m207").replace("EL0004", "\x1b[1mEL0004\x1b[0m").encode(),
        lambda text: text.replace("EL0004", "\\u001b[1mEL0004").encode(),
        lambda text: b"\0" * 999 + b" 10%|#\r 20%|##\r" + text.encode(),
        lambda text: text.replace(" ", "\u00a0").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_however_a_log_was_saved(saved, block_bytes, monkeypatch):
    expected = scan_text(JOB)
    monkeypatch.setattr(reading, "BLOCK_BYTES", block_bytes)
    found = scanned(saved(JOB)).findings()
    assert (outline(found), found[0].line, found[0].quotes) == (outline(expected), 9, expected[0].quotes)


@pytest.mark.parametrize(
    ("line", "usual", "odd"),
    [
        ("RuntimeError: step {} failed, error code is {}", 507048, 207001),
        ("at {}: EI{:04}: it failed", 2, 5),
        ("at {}:  exitcode  : -{} (pid: 7)", 6, 9),
        ("at {}: HCCL function error: f(), error code is {}", 21, 24),
    ],
)
def test_a_flood_is_counted_and_hides_no_other_code(line, usual, odd):
    lines = [f"[rank{n % 2}]: {line.format(1000 + n, usual)}\n" for n in range(600)]
    cause, flood = scan_text("".join(lines) + f"[rank1]: {line.format(1600, odd)}\n")
    assert (cause.standing, cause.line, flood.standing, flood.ranks) == ("cause", 601, "consequence", {0, 1})
    assert flood.count == 600 or "Error" not in line


class Endless(io.RawIOBase):
    def __init__(self, pieces):
        self.pieces, self.rest = iter(pieces), b""

    def readable(self):
        return True

    def readinto(self, buffer):
        self.rest = self.rest or next(self.pieces, b"")
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("piece", "count"),
    [
        (lambda n: b"step %d loss 0.5\n" % n * 2000, 100),
        (lambda n: b"no line end " * 4000, 80),
        (
            lambda n: (
                b"[rank%d]: %sError: %s\n" % (n % 9, bytes([65 + n % 26, 97 + n // 26 % 26]), b"x" * 900)
            ),
            2500,
        ),
    ],
)
def test_memory_does_not_grow_with_the_log(piece, count, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK_BYTES", 1 << 15)
    scan_text(JOB)
    scan = Scan()
    pieces = (piece(n) if n < count else b" EJ0001: at the very end" for n in range(count + 1))
    tracemalloc.start()
    try:
        scan.read(io.BufferedReader(Endless(pieces)), "")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 20
    assert any("EJ0001: at the very end" in finding.quotes[-1] for finding in scan.findings())


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("507033", "507033 (ACL_ERROR_RT_DEV_SETUP_ERROR): The device could not be opened"),
        ("0x32899", "207001"),
        ("0x7020010", "0x7020010: unknown code"),
        ("507033,207001", "ACL_ERROR_RT_MEMORY_ALLOCATION"),
        ("el0004", "expandable_segments"),
        ("-8005", "Another container"),
        ("9", "HCCL_E_TIMEOUT"),
        ("137", "SIGKILL"),
        ("Xid 79", "A GPU is lost"),
        ("TERM_RUNLIMIT", "time limit"),
        ("ERR02200", "only that an HCCL call failed"),
        ("EZ9999", "catch-all"),
        ("CUDA error 700", "CUDA_LAUNCH_BLOCKING"),
        ("CUDA out of memory. Tried to allocate", "The GPU ran out of memory"),
        ("599999", "599999: unknown code"),
        ("EI0777", "unknown message id. By its form it is a CANN error from HCCL"),
        ("ERR00777", "unknown code"),
        ("ACL_ERROR_MADE_UP", "unknown code"),
        ("NPU function error, error code is 512345", "512345: unknown code"),
        ("aclrtSetDevice gives 507033", "ACL_ERROR_RT_DEV_SETUP_ERROR"),
        ("all is well", "No known error"),
    ],
)
def test_the_command(explain, word, expected):
    output = explain(*word.split(" "))
    assert expected in output and ("unknown" not in expected or "Remedy" not in output)


def test_the_report_keeps_a_logs_text_harmless(explain, tmp_path):
    (tmp_path / "job.log").write_text("ValueError: [bold]x[/oops] \x1b]0;title\x07\x08\x9b2J\n" + JOB)
    output = explain(tmp_path / "job.log")
    assert "[bold]x[/oops]" in output and output.replace("\n", "").isprintable()
    document = json.loads(explain(tmp_path / "job.log", "--json"))
    assert (document["lines"], document["findings"][1]["codes"][0]["code"]) == (16, "207001")


def test_consequences_alone_are_not_called_a_cause(explain):
    assert explain(EXAMPLES["nccl-watchdog"]).startswith("No first cause is here")


@pytest.mark.parametrize(
    ("text", "opening"), [(JOB, "First cause (rank 1, line 9)"), ("507033\n", "507033 (ACL")]
)
def test_stdin(explain, monkeypatch, text, opening):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode()))))
    assert explain().startswith(opening)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_codes_from_a_slow_pipe(explain, monkeypatch, encoding):
    pieces = [bytes([byte]) for byte in "507033\r\nEL0004\r\n\r\n".encode(encoding)]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(Endless(pieces))))
    assert [code["code"] for code in json.loads(explain("--json"))["codes"]] == ["507033", "EL0004"]


def test_wrong_calls(explain, tmp_path):
    assert "'missing.log' is not a file" in explain("missing.log", code=2)
    assert "'missing.log' is not a file" in explain(__file__, "missing.log", code=2)
    assert "'--jsno' is not an option" in explain("507033", "--jsno", code=2)
    assert "has no files" in explain(tmp_path, code=2)
