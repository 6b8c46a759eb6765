"""What each rank of a job of two real processes does. Each function fails if it goes wrong."""

import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed import desync
from tests.oracle import Net, X, trained


def both(make=Net, **options):
    torch.manual_seed(0)
    original = make()
    return mw.parallelize(original, (X,), strategy="tensor", **options), original


@mock.patch.object(desync, "WARN_SECONDS", 1.0)
def slow():
    """Also with a collective under way that the other rank has not begun."""
    split, original = both()
    total = torch.ones(1)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        if mw.rank() == 1:
            work = dist.all_reduce(total, async_op=True)
            time.sleep(3)
        assert_close(split(X), original(X))
    assert ["rank 1 did not come" in str(each.message) for each in said] == [True] * (mw.rank() == 0)
    work.wait() if mw.rank() == 1 else dist.all_reduce(total)


def absent(wait):
    split, _ = both()
    if mw.rank() == 1:
        with pytest.raises(RuntimeError):
            wait()
    else:
        with pytest.raises(mw.MeshwrightError, match=r"rank 1 is waiting for rank 0 .* at worker\.py:\d+"):
            split(X)
        with pytest.raises(mw.MeshwrightError, match="out of step"):
            split(X)


def barrier():
    absent(lambda: dist.barrier())


def message():
    absent(lambda: dist.recv(torch.ones(1), src=0))


def other_call():
    split, _ = both(train=True)
    with pytest.raises(mw.MeshwrightError, match="is in another call"):
        split(X) if mw.rank() else mw.whole(split.up.weight)


def threads():
    """Each rank takes them in its own order, so a call may be refused."""
    split, original = both(train=True)
    outcomes, errors = [], []
    threading.excepthook = lambda failure: errors.append(failure.exc_value)

    def work(x):
        x = x.clone().requires_grad_()
        expected = torch.autograd.grad(original(x).square().sum(), x)
        for _ in range(30):
            try:
                outcomes.append((torch.autograd.grad(split(x).square().sum(), x), expected))
            except mw.MeshwrightError:
                outcomes.append(None)
                return

    for inputs in ([X], [X, X], [X, -X]):
        workers = [threading.Thread(target=work, args=(x,), daemon=True) for x in inputs]
        for each in workers:
            each.start()
        for each in workers:
            each.join(10 if len(inputs) > 1 else None)
        assert not errors, errors
        assert len(outcomes) >= 30 and outcomes[:30].count(None) == 0
        if None in outcomes:
            break
    for outcome in filter(None, outcomes):
        assert_close(*outcome)


def compiled():
    for body in (None, lambda s, x: s.both(x if x.sum() < 99 else -x)):
        split, original = both(lambda: Net(body), train=True)  # noqa: B023
        around = torch.compile(lambda x: split(x * 2).tanh() + split.up(x)[:, :8], backend="aot_eager")  # noqa: B023
        assert_close(around(X), original(X * 2).tanh() + original.up(X)[:, :8])
        weights = trained(torch.compile(split, backend="aot_eager"))
        assert_close(list(weights.values()), list(trained(original).values()))


def failure_while_loading():
    def init(name, tensor):
        if mw.rank() == 1 and name == "down.weight":
            raise OSError("no such thing")
        tensor.normal_()

    with torch.device("meta"):
        blank = Net()
    with pytest.raises((OSError, mw.MeshwrightError), match="no such thing"):
        mw.parallelize(blank, (X,), strategy="tensor", init=init)
    split, original = both()
    assert_close(split(X), original(X))
