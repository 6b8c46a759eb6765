"""Real processes."""

import signal

import pytest

import meshwright as mw
from tests.helpers import launch_on_cpu
from tests.training import worker
from tests.training.loop import assert_all_equal, training_on


@pytest.mark.grid(keep="3 shm|2 gloo")
@pytest.mark.parametrize("job", ["3 shm", "2 gloo", "4 gloo"], indirect=True)
def test_every_strategy_through_shared_memory_and_through_gloo(job, tmp_path):
    assert set(job(worker.every_strategy, tmp_path)) == {"passed"}


def test_a_kill_in_the_middle_of_a_save_leaves_the_previous_checkpoint(tmp_path):
    assert launch_on_cpu(2, worker.__file__, tmp_path).returncode == 128 + signal.SIGKILL
    assert len(list(tmp_path.glob("shards-*"))) == 2

    def load(model):
        assert mw.load(tmp_path, model) == "first"
        return mw.full_state_dict(model)

    assert_all_equal(
        training_on(1, worker.build(1), worker.BATCHES[0], load), worker.build(0).state_dict(), 0
    )
