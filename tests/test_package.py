"""What a user gets from installing: the wheel, the version, quick help and completion."""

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
