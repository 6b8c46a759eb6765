"""Commands with a time limit, as `doctor` and `kernels build` run them."""

import pytest

from meshwright.support.child_processes import ChildProcesses, Command, side_by_side
from tests.launch.helpers import eventually, has_ended

LEAVES_A_CHILD = "/bin/sleep 600 & echo $! > part; mv part child; echo $!"


def test_what_a_command_leaves_running_ends_with_it(tmp_path):
    ended = ChildProcesses().run(Command(["/bin/sh", "-c", LEAVES_A_CHILD], folder=tmp_path), 120)
    assert ended.code == 0
    eventually(lambda: has_ended(int(ended.stdout)), "the command's child to end")


def test_an_interrupt_ends_what_runs_and_starts_no_more(tmp_path):
    def work(children, script):
        if script is None:
            eventually((tmp_path / "child").exists, "the other command to start")
            raise KeyboardInterrupt
        return children.run(Command(["/bin/sh", "-c", script], folder=tmp_path), 600)

    with pytest.raises(KeyboardInterrupt):
        side_by_side(work, [None, f"{LEAVES_A_CHILD}; wait", *["/bin/sleep 600"] * 8], 2)
    eventually(lambda: has_ended(int((tmp_path / "child").read_text())), "the command's child to end")
