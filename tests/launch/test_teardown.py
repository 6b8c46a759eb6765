"""No process is left behind, whatever was killed and however."""

import contextlib
import os
import signal
import subprocess

import psutil
import pytest

from meshwright.launch import Job, supervisor
from meshwright.launch.console import Console
from meshwright.launch.logs import Logs
from meshwright.launch.worker_group import Exited, Finished, Rendezvous, Worker
from tests.launch.helpers import alive, eventually

FAMILY = """
    if rank == 1:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sleeper(f"child{rank}", env={})
    sleeper(f"daemon{rank}", start_new_session=True)
    mark(f"worker{rank}")
    wait_for("done")
"""
EVERYONE = [f"{role}{rank}" for role in ("worker", "child", "daemon") for rank in (0, 1)]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_even_a_worker_that_ignores_it(launcher, signum):
    job = launcher.start(
        "-n",
        2,
        "--grace",
        0.3,
        launcher.script(FAMILY),
        preexec_fn=lambda: signal.signal(signum, signal.SIG_DFL),
    )
    processes = launcher.marked(*EVERYONE)
    job.send_signal(signum)
    done = launcher.finish(job)
    assert (done.returncode, done.stderr) == (128 + signum, f"meshwright: stopped by {signum.name}\n")
    assert not any(map(alive, processes))


def test_a_worker_gets_the_signal_once_and_time_to_act_on_it(launcher):
    script = """
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
        mark("ready")
        while not heard:
            time.sleep(0.01)
        time.sleep(0.3)
        print("saved after", len(heard))
    """
    job = launcher.start("--grace", 600, launcher.script(script))
    launcher.marked("ready")
    os.killpg(job.pid, signal.SIGTERM)  # the launcher's whole group, as a terminal or a scheduler would
    assert launcher.finish(job).stdout.endswith("saved after 1\n")


# It takes longer than the part of the grace period that every process gets.
CHECKPOINT = f"""
    def save(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep({supervisor.BRIEF_GRACE_SECONDS + 1.5})
        print("saved")
        sys.exit(0)

    if rank == 0:
        signal.signal(signal.SIGTERM, save)
    mark(f"worker{{rank}}")
    wait_for("fail" if rank else "never")
    sys.exit(5)
"""


def test_the_grace_period_is_torchruns(machine):
    assert Job(command=["unused"]).grace_seconds == 30
    machine.set(TORCH_ELASTIC_SHUTDOWN_TIMEOUT=90)
    assert Job(command=["unused"]).grace_seconds == 90
    machine.set(PET_SHUTDOWN_TIMEOUT=45)
    assert Job(command=["unused"]).grace_seconds == 45


def test_a_checkpoint_survives_a_scheduler_that_signals_every_process(launcher, machine):
    """Behind a wrapper script, which the signal ends at once."""
    machine.program("wrapper", f"{launcher.python} {launcher.script(CHECKPOINT)}; exit $?")
    job = launcher.start("--no-python", "wrapper")
    [worker] = launcher.marked("worker0")
    for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    done = launcher.finish(job)
    assert done.returncode == 143 and done.stdout.endswith("saved\n") and not alive(worker)


def test_after_a_failure_a_worker_that_handles_the_signal_has_its_time(launcher):
    job = launcher.start("-n", 2, launcher.script(CHECKPOINT))
    launcher.marked("worker0", "worker1")
    launcher.release("fail")
    done = launcher.finish(job)
    assert done.returncode == 5 and done.stdout.endswith("saved\n")


def test_after_a_failure_a_worker_that_ignores_the_signal_is_not_waited_for(launcher):
    script = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(f"worker{rank}")
        wait_for("never" if rank else "worker1")
        sys.exit(5)
    """
    # With a usual period that outlasts the test's patience, only not waiting can end the job.
    endless = "from meshwright.launch import job; job.USUAL_GRACE_SECONDS = 600; "
    endless += "from meshwright.launch import supervisor; supervisor.USUAL_GRACE_SECONDS = 600"
    program = [launcher.python, "-c", f"{endless}; from meshwright.cli import main; main()", "launch"]
    assert launcher.run("-n", 2, launcher.script(script), program=program).returncode == 5


def test_another_signal_can_be_made_to_stop_the_job(launcher):
    script = (
        "signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('saved'))); mark('ready'); wait_for('never')"
    )
    job = launcher.start("--signals-to-handle", "SIGTERM,SIGUSR1", launcher.script(script))
    launcher.marked("ready")
    job.send_signal(signal.SIGUSR1)
    done = launcher.finish(job)
    assert done.returncode == 128 + signal.SIGUSR1 and done.stdout.endswith("saved\n")


def test_a_second_ctrl_c_does_not_wait_for_the_grace_period(launcher):
    script = "signal.signal(signal.SIGINT, lambda *_: mark('heard')); mark('ready'); wait_for('never')"
    job = launcher.start("--grace", 600, launcher.script(script))
    launcher.marked("ready")
    job.send_signal(signal.SIGINT)
    [worker] = launcher.marked("heard")
    job.send_signal(signal.SIGINT)
    assert launcher.finish(job).returncode == 130
    assert not alive(worker)


@pytest.mark.parametrize("victims", ["launcher", "reaper", "launcher and its children"])
def test_sigkill_leaves_nothing(launcher, victims):
    job = launcher.start("-n", 2, launcher.script(FAMILY))
    processes = launcher.marked(*EVERYONE)
    main, reaper = psutil.Process(job.pid), processes[0].parent()
    # The shell that starts the sentinel is a child too, until it has done so.
    eventually(lambda: list(filter(alive, main.children())) == [reaper], "the sentinel to start")
    doomed = {"launcher": [main], "reaper": [reaper]}.get(victims) or [main, reaper]
    for signum in (signal.SIGSTOP, signal.SIGKILL):  # so that none has time to clean up for another
        for process in doomed:
            process.send_signal(signum)
    eventually(lambda: not any(map(alive, [*processes, reaper])), "every process to end")
    done = launcher.finish(job)
    if victims == "reaper":
        assert done.returncode == 1 and "the process that supervises it was killed" in done.stderr


def test_what_a_successful_job_leaves_running_is_ended(launcher):
    job = launcher.start("-n", 2, "--grace", 0.3, launcher.script(FAMILY))
    processes = launcher.marked(*EVERYONE)
    launcher.release("done")
    assert launcher.finish(job).returncode == 0
    assert not any(map(alive, processes))


def test_a_suspended_worker_does_not_hold_up_the_end(launcher):
    script = """
        mark(f"worker{rank}")
        wait_for("fail" if rank else "never")
        sys.exit(5)
    """
    job = launcher.start("-n", 2, launcher.script(script))
    workers = launcher.marked("worker0", "worker1")
    workers[0].suspend()
    launcher.release("fail")
    assert launcher.finish(job).returncode == 5
    assert not any(map(alive, workers))


class StuckWorkerGroup:
    """Stands in for a wedged driver or a silent node, which no test can make on demand."""

    workers = (Worker(0, "gpu-7", "cuda:0", [], {}), Worker(1, "gpu-7", "cuda:1", [], {}))

    def __init__(self, survivors):
        self._survivors = survivors

    def start(self, emit):
        self._emit = emit
        emit(Exited(0, 3, stopped=False, oom_killed=False, shared_memory=None))

    def stop(self, signum, grace_seconds):
        if self._survivors and signum == signal.SIGKILL:
            self._emit(Finished(self._survivors))


@pytest.mark.parametrize(
    ("survivors", "message"),
    [
        (["process 42 on gpu-7"], "could not kill process 42 on gpu-7"),
        ([], "could not confirm the end of rank 1"),
    ],
)
def test_what_cannot_be_killed_is_reported_and_not_waited_for(
    tmp_path, monkeypatch, capfd, survivors, message
):
    monkeypatch.setattr(supervisor, "TEARDOWN_SECONDS", 0.1)
    job, console = Job(command=["unused"], grace_seconds=0), Console(passthrough=False)
    rendezvous = Rendezvous(address="127.0.0.1", port=1, world_size=2, nodes=1, run_id="", restart=0)
    watching = supervisor.Supervisor(
        job, StuckWorkerGroup(survivors), rendezvous, console, Logs(tmp_path, print), None
    )
    assert watching.run().code == 3
    assert message in capfd.readouterr().err


def test_a_closed_pipe_ends_the_job_quietly(launcher):
    job = launcher.start(launcher.script("mark('worker')\nwhile True: print('y')"))
    [worker] = launcher.marked("worker")
    job.stdout.close()
    done = launcher.finish(job)
    assert (done.returncode, done.stderr) == (141, "")
    assert not alive(worker)


def test_workers_are_stopped_while_nobody_reads_the_output(launcher):
    job = launcher.start(launcher.script("mark('worker')\nwhile True: print('y' * 1000)"))
    [worker] = launcher.marked("worker")
    job.stdout.peek()
    job.send_signal(signal.SIGTERM)
    eventually(lambda: not alive(worker), "the worker to end")
    assert launcher.finish(job).returncode == 143


def test_under_nohup_a_hangup_is_ignored(launcher):
    script = launcher.script("mark('worker'); wait_for('done'); print('finished')")
    job = launcher.start(
        script, stderr=subprocess.STDOUT, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)
    )
    launcher.marked("worker")
    job.send_signal(signal.SIGHUP)
    launcher.release("done")
    done = launcher.finish(job)
    assert done.returncode == 0 and done.stdout.endswith("finished\n")
