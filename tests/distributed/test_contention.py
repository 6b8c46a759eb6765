"""A waiting rank spins only while the cores are its own."""

import os
import sys
import threading
from types import SimpleNamespace

import pytest

from meshwright.distributed import contention, shm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Lets seconds pass, for some of which this process is said to have stood ready to run."""
    path, totals = tmp_path / f"proc/{os.getpid()}/schedstat", [0.0, 0.0]
    path.parent.mkdir(parents=True)
    monkeypatch.setenv("MESHWRIGHT_SYSROOT", str(tmp_path))
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=lambda: totals[0]))

    def let_pass(seconds, delayed):
        totals[:] = totals[0] + seconds, totals[1] + delayed
        path.write_text(f"1 {totals[1] * 1e9:.0f} 1\n")

    return let_pass


def test_spinning_follows_the_other_work(kernel):
    with shm.create(2) as file:
        own, peer = (
            shm.Segment(f"/proc/self/fd/{file.fileno()}", at, (0, 1), [os.getpid()] * 2, 500) for at in (0, 1)
        )

    def spins_after(seconds, delayed):
        kernel(seconds, delayed)
        peer.mailbox.spins, late = 10**9, threading.Timer(0.1, peer.barrier, [0])
        late.start()
        own.barrier(0)
        late.join()
        return own.mailbox.spins

    history = [(0.1, 0.001), (0.1, 0.04), (0.01, 0), (0.1, 0), (600, 0.03)]
    assert [spins_after(*each) for each in history] == [500, 100, 100, 500, 100]


def test_a_kernel_that_keeps_no_count_shows_none(kernel):
    found = contention.Contention(1)
    kernel(1, 1)
    assert not found.is_high()
