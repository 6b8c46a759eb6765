"""Real processes."""

import signal
from pathlib import Path

import pytest

import meshwright as mw
from tests.helpers import launch_on_cpu
from tests.training import worker
from tests.training.loop import assert_all_equal, training_on


def launch(ranks, *arguments, **env):
    return launch_on_cpu(ranks, Path(worker.__file__), *arguments, **env)


@pytest.mark.parametrize(("ranks", "shared"), [(3, "1"), (2, "0"), (4, "0")])
def test_every_strategy_through_shared_memory_and_through_gloo(tmp_path, ranks, shared):
    job = launch(ranks, "every_strategy", tmp_path, MESHWRIGHT_SHARED_MEMORY=shared)
    assert job.returncode == 0 and job.stdout.count("passed") == ranks, job.stderr


def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(tmp_path):
    assert launch(2, "killed_while_saving", tmp_path).returncode == 128 + signal.SIGKILL
    assert len(list(tmp_path.glob("shards-*"))) == 2

    def load(model):
        assert mw.load(tmp_path, model) == "first"
        return mw.full_state_dict(model)

    assert_all_equal(
        training_on(1, worker.build(1), worker.BATCHES[0], load), worker.build(0).state_dict(), 0
    )
