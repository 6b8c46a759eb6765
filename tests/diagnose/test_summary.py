"""Telling a cause from its consequences."""

import pytest

from meshwright.diagnose.outcome import Outcome, first_failure
from meshwright.diagnose.summary import summarize


def rank(number, code=1, at=None, **facts):
    return Outcome(f"rank {number}", "node", f"cuda:{number}", code=code, failed_at=at, **facts)


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: [../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1",
        "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error [127.0.0.1]:1: Connection reset by peer",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.",
        "torch.distributed.DistBackendError: NCCL error\nncclRemoteError: A call failed",
        "[rank0]:[E ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL",
        "RuntimeError: EI0002: The wait execution of the Notify register times out.",
    ],
)
def test_a_lost_peer_is_a_consequence_even_if_it_comes_first(error):
    outcomes = [rank(0, at=1, stderr_tail=error), rank(1, at=2, exception="ValueError: bad batch")]
    assert first_failure(outcomes) is outcomes[1]
    assert "lost its peer, as a consequence" in summarize(outcomes[1], outcomes)[0]


@pytest.mark.parametrize(
    "error",
    [
        "ConnectionResetError: [Errno 104] Connection reset by peer",
        'Traceback (most recent call last):\n  File "a.py"\n    except DistNetworkError: x()\nKeyError: 1',
    ],
)
def test_other_errors_keep_their_order(error):
    outcomes = [rank(0, at=2, exception="ValueError: later"), rank(1, at=1, exception=error)]
    assert first_failure(outcomes) is outcomes[1]


def test_an_abort_during_shutdown_does_not_hide_the_exception_before_it():
    cause = rank(0, -6, at=1, exception="ValueError: bad batch")
    assert cause.exit_code == 1
    assert summarize(cause, [cause])[0].endswith("raised an exception\nValueError: bad batch")


def test_a_kill_outranks_the_refusal_that_it_provokes():
    outcomes = [rank(0, 2, at=1, refusal="rank 1 is gone"), rank(1, -9, at=2)]
    assert first_failure(outcomes).exit_code == 137


def test_a_lost_peer_with_no_failure_before_it_points_to_the_rank_that_left():
    outcomes = [rank(0, at=1, exception="RuntimeError: Connection closed by peer"), rank(1, 0)]
    assert (
        "rank 1 (host node, device cuda:1) exited with code 0 too early"
        in summarize(outcomes[0], outcomes)[-1]
    )


def test_a_large_job_is_summed_up_in_a_few_lines():
    outcomes = [rank(n, at=1 + n, exception="KeyError: 'lr'") for n in range(32)]
    outcomes += [rank(n, -15, stopped=True) for n in range(32, 64)]
    same, stopped, cause = summarize(outcomes[0], outcomes)
    assert same.endswith("rank 8 and 23 more each failed with the same error")
    assert stopped.endswith("and 24 more each was stopped by the launcher, as a consequence")
    assert cause == "first failure: rank 0 (host node, device cuda:0) exited with code 1\nKeyError: 'lr'"


def test_without_a_report_the_last_traceback_is_taken_from_stderr():
    opening = "Traceback (most recent call last):"
    text = f"{opening}\nOld: x\n10%\r20%\n{opening}\nNewError: y\n"
    assert rank(0, stderr_tail=text).last_words == f"{opening}\nNewError: y"
    assert rank(0, stderr_tail="10%\r20%\r\nbye\n").last_words == "20%\nbye"


def test_a_data_loaders_bus_error_points_to_shared_memory():
    cause = rank(0, at=1, exception="RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.")
    assert "--shm-size" in summarize(cause, [cause])[-1]


def test_a_vendors_error_comes_with_its_cause_and_remedy():
    waiting = rank(0, at=1, exception="RuntimeError: sync failed, error code:507048\nEI0002: It timed out.")
    cause = rank(1, at=2, exception="RuntimeError: NPU function error: f(), error code is 207008")
    assert first_failure([waiting, cause]) is cause
    assert summarize(cause, [waiting, cause])[-1].splitlines() == [
        "207008 (ACL_ERROR_RT_NO_STREAM_RESOURCE): All streams are in use.",
        "Cause: The NPU ran out of streams, typically during graph capture.",
        "Remedy: Capture fewer shapes, or run eagerly.",
    ]


def test_an_exception_that_points_to_earlier_output_is_explained_from_there():
    exception = "RuntimeError: The Inner error is reported as above."
    cause = rank(0, at=1, exception=exception, stderr_tail=f"EZ3003: No kernel for Foo\n{exception}")
    assert "replace the operator" in summarize(cause, [cause])[-1]


def test_an_abort_is_explained_by_the_exception_of_cpp_before_it():
    def aborted(number, what):
        text = f"terminate called after throwing\n  what():  {what}\nFatal Python error: Aborted\n"
        return rank(number, -6, at=1 + number, stderr_tail=text)

    outcomes = [aborted(0, "Watchdog caught collective operation timeout"), aborted(1, "CUDA out of memory")]
    assert first_failure(outcomes) is outcomes[1]
    assert "The GPU ran out of memory" in summarize(outcomes[1], outcomes)[-1]
