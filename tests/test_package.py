"""What a user gets from installing: the wheel, the version, quick help and completion."""

import importlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from meshwright import __version__
from tests.helpers import ROOT, meshwright


def test_the_wheel_holds_every_file_under_src(tmp_path):
    # A copy, because setuptools also packs whatever an earlier build has listed.
    source = shutil.copytree(
        ROOT / "src", tmp_path / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    )
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    build = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert build.returncode == 0, build.stderr
    with zipfile.ZipFile(tmp_path / f"dist/meshwright-{__version__}-py3-none-any.whl") as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
    assert "meshwright/py.typed" in files


def test_version():
    done = meshwright("--version")
    assert (done.returncode, done.stdout) == (0, f"meshwright {__version__}\n")


def test_help_imports_nothing_slow():
    done = meshwright("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "transformers", "numpy", "huggingface_hub", "ray"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ge", ["generate"]),
        ("generate --max-", ["--max-new-tokens"]),
        ("kernels b", ["build"]),
        ("launch -n 2 --dev", ["--device", "--devices"]),
        ("launch --nproc", ["--nproc-per-node"]),
        ("launch tra", []),  # the shell then offers files
    ],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"meshwright {typed}", "COMP_CWORD": str(len(typed.split()))}
    done = meshwright(env=os.environ | words | {"_MESHWRIGHT_COMPLETE": "complete_bash"})
    assert (done.returncode, done.stdout.split()) == (0, offered), done.stderr


RELEASED = {
    "meshwright": """DistOp Mesh MeshwrightError Plan clip_grad_norm_ data_shard device forward_backward
        from_pretrained full_state_dict init load parallelize plan plan_of program_of rank register_rule save
        shard_op shard_tensor simulate verify world_size""",
    "meshwright.devices": """Device Hidden Listing Mask Probe Vendor collective_dtypes cpu_budget
        host_memory_available set_visible_ids supports_bfloat16 survey vendor visible_devices visible_ids""",
    "meshwright.launch": "Job describe refuse run",
    "meshwright.errors": """MeshwrightError DeviceError LaunchError ShardingError CaptureError PlanError
        LoadError RankError""",
    "meshwright.devices.ascend.layouts": "stored_shape",
    "meshwright.kernels.ascend.packing": "pack unpack",
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_stay_where_they_were(path):
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path].split() if not callable(getattr(module, name, None))] == []
