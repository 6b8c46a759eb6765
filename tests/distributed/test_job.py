"""Real processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from meshwright import MeshwrightError
from meshwright.distributed import shm
from tests.distributed import worker
from tests.helpers import ROOT, launch_on_cpu

WORKER = Path(worker.__file__)
WITH_TESTS = {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))}
ON_CPU = {"MESHWRIGHT_DEVICE": "cpu"} | WITH_TESTS


@pytest.mark.grid(keep="3 shm|2 gloo")
@pytest.mark.parametrize(
    ("job", "groups"),
    [
        ("2 shm", ["SharedGroup"] * 2),
        ("3 shm", ["SharedGroup"] * 3),
        ("4 shm", ["SharedGroup"] * 4),
        ("2 gloo", ["C10dGroup"] * 2),
        ("3 gloo", ["C10dGroup"] * 3),
        ("4 gloo", ["C10dGroup"] * 4),
    ],
    indirect=["job"],
)
def test_collectives_and_a_model_on_loopback(job, groups):
    assert job(worker.check_everything) == groups


def test_a_plain_process_is_a_job_of_one():
    job = subprocess.run([sys.executable, WORKER], capture_output=True, text=True, env=os.environ | ON_CPU)
    assert job.returncode == 0 and job.stdout == "passed with SingleRankGroup\n", job.stderr


@pytest.mark.exhaustive
def test_a_job_started_by_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    # Without this, torchrun's own store would listen on every interface.
    env = os.environ | ON_CPU | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", *flags, WORKER]
    job = subprocess.run(command, capture_output=True, text=True, env=env)
    assert job.returncode == 0 and job.stdout.count("passed with") == 2, job.stderr


def test_a_rank_notices_that_its_peer_has_left():
    job = launch_on_cpu(2, WORKER, "leave", **WITH_TESTS)
    assert job.returncode == 1
    assert "Rank 1 ended while this rank was waiting for it" in job.stderr


def test_too_little_shared_memory_is_explained_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(shm, "FOLDER", str(tmp_path))
    monkeypatch.setattr(shm, "SLOT_BYTES", 1 << 60)
    with pytest.raises(MeshwrightError, match=r"Too little shared memory: 2 CPU ranks need .* --shm-size"):
        shm.create(2)
    assert list(tmp_path.iterdir()) == []
