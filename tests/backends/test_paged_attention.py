import os
import subprocess
import sys

import pytest
import torch

from meshwright.backends.paged_attention import paged_attention
from meshwright.backends.paged_checks import checked_kernel
from tests.backends import paged
from tests.helpers import ROOT


@pytest.mark.parametrize("case", paged.CASES)
def test_the_operator_is_attention_over_each_requests_keys(case):
    paged.check(torch.ops.meshwright.paged_attention, **paged.CASES[case])


@pytest.mark.grid(keep="interpret")
@pytest.mark.parametrize(("task", "interprets"), [("interpret", "1"), ("compile", "0")])
def test_the_triton_kernels(task, interprets, tmp_path):
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": interprets, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.backends.paged", task]
    job = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env)
    assert job.returncode == 0 and job.stdout == "passed\n", job.stderr


def test_a_kernel_that_is_right_on_one_page_only_is_caught_at_once():
    def first_page_only(query, key, value, key_pages, value_pages, table, *rest):
        return paged_attention(query, key, value, key_pages, value_pages, table[:, :1], *rest)

    short = {"steps": [(0, 3, 1)]}
    paged.check(first_page_only, **short)
    paged.check(lambda *args: checked_kernel(paged_attention).run(*args)[0], **short)
    with pytest.raises(ArithmeticError, match="on long requests"):
        paged.check(checked_kernel(first_page_only).run, **short)
