"""Runs the `python` blocks of the pages on the Python interface. Blocks marked `py` are fragments."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/training.md"])
def test_the_examples_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    env = os.environ | {"MESHWRIGHT_DEVICE": "cpu"}
    job = subprocess.run(
        [sys.executable, "-c", "\n".join(blocks)], capture_output=True, text=True, env=env, cwd=tmp_path
    )
    assert blocks and job.returncode == 0, job.stderr
