"""What only real processes show: ranks that are absent or slow, threads, and a compiler around the model."""

import pytest

from tests.runtime import worker


@pytest.mark.grid(keep="gloo")
@pytest.mark.parametrize(
    ("job", "check"),
    [
        ("2 shm", worker.slow),
        ("2 shm", worker.other_call),
        ("2 shm", worker.failure_while_loading),
        ("2 shm", worker.compiled),
        ("2 gloo", worker.slow),
        ("2 gloo", worker.other_call),
        ("2 gloo", worker.failure_while_loading),
        ("2 gloo", worker.compiled),
    ],
    indirect=["job"],
)
def test_two_ranks(job, check):
    assert job(check) == [None, None]


@pytest.mark.ends_job
@pytest.mark.grid(keep="gloo-barrier")
@pytest.mark.parametrize(
    ("job", "check"),
    [
        ("2 shm", worker.barrier),
        ("2 gloo", worker.barrier),
        ("2 shm", worker.message),
        ("2 shm", worker.threads),
    ],
    indirect=["job"],
)
def test_two_ranks_that_fall_out_of_step(job, check):
    assert job(check) == [None, None]
