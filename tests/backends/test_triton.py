"""The fused Triton kernels compile for real GPUs. `make test-accelerator` checks their values."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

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


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
@pytest.mark.parametrize("capability", ["80", "90"])
@pytest.mark.parametrize(
    ("dtype", "weights"),
    [
        ("bfloat16", "int4 int8 e4m3 int4:experts MXFP4:experts"),
        ("float16", "gptq4:shuffled Q5_K Q6_K"),
        ("float32", "codebook"),
    ],
)
def test_quantized_kernels_compile_once_and_keep_to_their_registers(capability, dtype, weights, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    job = subprocess.run(
        [sys.executable, "-m", "tests.backends.compile_quantized", capability, dtype, *weights.split()],
        cwd=ROOT,
        env=env | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert job.returncode == 0, job.stderr
    variants = [json.loads(line) for line in job.stdout.splitlines()]
    assert {each["weight"] for each in variants} == set(weights.split())
    for each in variants:
        assert not (each["spilled"] or each["rounds_or_races"]) and each["shared"] <= 48 << 10, each
        assert each["kernel"] != "row_by_row" or "128" in each["loads"], each
