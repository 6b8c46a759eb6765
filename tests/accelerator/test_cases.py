"""`make test-accelerator`, on the stand-in."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.accelerator import standin
from tests.accelerator.case import PLACEMENTS
from tests.helpers import ROOT

TROUBLED_CASES = """
import os, time, warnings
import meshwright as mw
from tests.accelerator.case import Skip, case

@case(on=["each"], seconds=0.5)
def hangs(folder):
    time.sleep(600 * mw.rank())

@case(on=["each"])
def falls_back(folder):
    warnings.warn("It runs eagerly.")

@case(on=["each"], warns="eagerly")
def may_fall_back(folder):
    warnings.warn("It runs eagerly.")
    return {"answer": 42}

@case(on=["each"])
def does_not_apply(folder):
    raise Skip("No such kernel here.")

@case(on=["each"])
def raises(folder):
    assert mw.rank() == 0, "wrong on the second rank"
"""


def make(folder, env, *flags):
    flags = " ".join(f"'{each}'" for each in ("--report", folder, "--seconds", "inf", *flags))
    command = ["make", "-s", "test-accelerator", f"PYTHON={sys.executable}", f"FLAGS={flags}"]
    job = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    return job, json.loads(path.read_text()) if (path := folder / "report.json").exists() else None


def passed(folder, guise, *only):
    job, report = make(folder, standin.environment(guise), "--only", *only)
    assert job.returncode == 0, (folder / "report.md").read_text() if report else job.stderr
    assert report["ok"] and len(report["devices"]) == 2 and "stand-in" in report["devices"][0]
    assert {each["result"] for each in report["cases"]} <= {"passed", "skipped"}
    return {each["name"]: each for each in report["cases"]}


@pytest.mark.parametrize(
    ("guise", "placement", "names"),
    [
        (
            "npu",
            "each",
            "collectives.values fusion.phi generation.a_rank_without_heads training.float32 "
            "serving.answers_are_the_unsplit_models serving.the_host_never_waits "
            "quantized.a_mixture_of_experts_generates "
            "weight_kernels.a_wrong_kernel_is_switched_off_on_all_ranks",
        ),
        (
            "cuda",
            "one",
            "fusion.phi replay.callbacks_that_write target.autocast_rules training.float32 "
            "weight_kernels.a_wrong_kernel_is_switched_off_on_all_ranks",
        ),
    ],
    ids=["npu", "cuda"],
)
def test_a_sample_of_the_cases(guise, placement, names, tmp_path):
    if guise == "cuda":
        pytest.importorskip("triton")
    cases = passed(tmp_path, guise, *(f"{placement}:{name}" for name in names.split()))
    assert {cases[name]["result"] for name in names.split()} == {"passed"}


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("guise", ["cuda", "npu"])
def test_the_cases(guise, placement, tmp_path):
    cases = passed(tmp_path, guise, f"{placement}:*")
    assert cases["generation.float32"]["result"] == cases["training.under_autocast"]["result"] == "passed"
    if guise == "npu" or find_spec("triton"):  # or the cases of fused kernels could all skip unnoticed
        assert cases["fusion.a_chain_that_reads_written_memory_stays"]["result"] == "passed"


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_the_commands_and_the_benchmark(tmp_path):
    cases = passed(tmp_path, "cuda", "devices", "doctor", "benchmark")
    assert "cuda:1" in cases["devices"]["detail"] and "nccl" in cases["doctor"]["detail"].lower()
    figures = cases["benchmark"]["figures"]
    assert [row["figure"] for row in figures["rows"].values()] == [None] * 5
    assert cases["benchmark"]["detail"].count("not measured") == 5
    assert 0 < figures["counts"]["1B ours"]["launches"] < figures["counts"]["1B eager"]["launches"]


@pytest.mark.exhaustive
def test_a_case_that_goes_wrong_loses_no_other(tmp_path):
    (tmp_path / "troubled.py").write_text(TROUBLED_CASES)
    job, report = make(tmp_path, standin.environment("npu"), "--cases", tmp_path, "--only", "each:*")
    cases = {each["name"].removeprefix("troubled."): each for each in report["cases"][1:]}
    assert job.returncode != 0 and not report["ok"]
    assert [each["result"] for each in cases.values()] == ["failed", "failed", "passed", "skipped", "failed"]
    assert "in hangs" in cases["hangs"]["detail"] and "second rank" in cases["raises"]["detail"]
    assert "It runs eagerly" in cases["falls_back"]["detail"]
    assert "answer: 42" in (tmp_path / "report.md").read_text()


def test_without_a_device_it_says_so_and_fails(tmp_path):
    job, report = make(tmp_path, os.environ, "--device", "cpu")
    assert job.returncode != 0 and "No accelerator is visible" in job.stderr and report is None


def test_a_choice_of_nothing_does_not_pass(tmp_path):
    job, _ = make(tmp_path, standin.environment("npu"), "--only", "docter")
    assert job.returncode != 0 and "matches nothing" in job.stderr


def test_missing_packages_are_named():
    job = subprocess.run(
        [sys.executable, "-S", "-m", "tests.accelerator"], cwd=ROOT, capture_output=True, text=True
    )
    assert job.returncode == 1 and "lacks these packages" in job.stderr and "highspy" in job.stderr
