"""The fused Triton kernels compile for real GPUs. `make test-accelerator` checks their values."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.exhaustive
def test_each_kernel_compiles_and_other_lengths_need_no_other_code(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    job = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_fused.py"), "80", "90"],
        env=env | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    reports = json.loads(job.stdout)
    assert list(reports) == ["80", "90"]
    for capability, report in reports.items():
        assert list(report["decoding"].values()) == [1, 1, 1]
        assert [name.split()[1] for name in report["all"]] == [f"sm_{capability}"] * 6
