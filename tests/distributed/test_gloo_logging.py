import os

import pytest

from meshwright.distributed.gloo_logging import without_gloo_report


def test_only_gloos_report_is_left_out_even_if_the_group_fails(capfd):
    with pytest.raises(RuntimeError), without_gloo_report():
        os.write(1, b"before\n[Gloo] Rank 0 is connected to 1 peer ranks. Expected number is : 1\nafter\n")
        raise RuntimeError
    os.write(1, b"later\n")
    assert capfd.readouterr().out == "before\nafter\nlater\n"
