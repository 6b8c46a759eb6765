"""A job that fails or hangs ends with its real cause."""

import re
import signal
import socket
from pathlib import Path

import pytest

from tests.launch.helpers import eventually, summary

HOST = socket.gethostname()


def test_the_last_lines_are_the_first_failures_own_traceback(launcher):
    script = """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if rank == 1:
            raise ValueError("bad batch")
        dist.all_reduce(torch.ones(1))
    """
    done = launcher.run("-n", 2, launcher.script(script))
    logs, consequence, cause = summary(done.stderr).split("meshwright: ")[1:]
    assert done.returncode == 1
    assert re.match(r"rank 0 .* as a consequence", consequence)
    assert cause.startswith(f"first failure: rank 1 (host {HOST}, device cpu:0)")
    assert "Traceback" in cause and cause.endswith("ValueError: bad batch\n")
    assert "ValueError: bad batch" in (Path(logs.split(" is in ")[1].strip()) / "rank-1.log").read_text()


def test_a_consequence_that_is_heard_first_is_not_taken_for_the_cause(launcher):
    script = """
        if rank == 0:
            mark("victim")
            raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4786")
        wait_for("victim")
        while os.path.exists(f"/proc/{Path('victim.pid').read_text()}"):
            time.sleep(0.01)
        os.write(2, b"disk is full\\n")
        os._exit(7)
    """
    done = launcher.run("-n", 2, launcher.script(script))
    assert done.returncode == 7
    assert "lost its peer, as a consequence" in summary(done.stderr)
    assert done.stderr.endswith(
        f"first failure: rank 1 (host {HOST}, device cpu:0) exited with code 7\ndisk is full\n"
    )


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ("sys.exit(3)", 3, "exited with code 3"),
        ("sys.exit('no such file')", 1, "exited with code 1\nno such file"),
        ("import broken", 1, "SyntaxError"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "killed by SIGTERM, which the launcher did not send"),
        ("import ctypes; ctypes.string_at(0)", 139, "in string_at"),
        ("sys.excepthook = sys.__excepthook__; {}['key']", 1, "KeyError: 'key'"),
    ],
)
def test_one_ranks_failure_is_the_jobs(launcher, fault, code, words):
    launcher.script("def (", "broken.py")
    done = launcher.run("-n", 2, launcher.script(f"if rank == 1: {fault}"))
    assert done.returncode == code
    assert words in done.stderr[done.stderr.index("first failure: rank 1") :]


def test_a_script_that_does_not_compile(launcher):
    done = launcher.run("-n", 2, launcher.script("def ("))
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("SyntaxError")


def test_a_rank_that_hangs_after_its_exception_still_ends_the_job(launcher):
    script = """
        import threading
        threading.Thread(target=wait_for, args=["never"]).start()
        assert rank == 0, "shape mismatch"
    """
    done = launcher.run("-n", 2, launcher.script(script))
    assert done.returncode == 1
    assert done.stderr.endswith("AssertionError: shape mismatch\n")


def test_an_exception_that_a_wrapper_survives_is_no_failure(launcher):
    launcher.script("raise ValueError('optional step')", "step.py")
    done = launcher.run("--no-python", "/bin/sh", "-c", '"$0" step.py || echo fine', launcher.python)
    assert done.returncode == 0 and done.stdout.endswith("fine\n")


@pytest.mark.parametrize("kills", [4, 5])
def test_out_of_memory_is_claimed_only_with_evidence(launcher, machine, kills):
    events = machine.write("/sys/fs/cgroup/memory.events", "oom 9\noom_kill 4\n")
    script = f"Path({str(events)!r}).write_text('oom 9\\noom_kill {kills}\\n'); os.kill(os.getpid(), 9)"
    done = launcher.run(launcher.script(script))
    assert done.returncode == 137
    assert "was killed by SIGKILL, which the launcher did not send" in done.stderr
    assert ("out of memory" in done.stderr) == (kills == 5)


def test_a_bus_error_points_to_shared_memory(launcher, machine):
    machine.write("/dev/shm/segment")
    machine.write("/proc/mounts", "shm /dev/shm tmpfs rw,nosuid,size=65536k 0 0\n")
    done = launcher.run(launcher.script("os.kill(os.getpid(), signal.SIGBUS)"))
    assert done.returncode == 135
    assert re.search(r"shared memory ran out\. /dev/shm holds 64\.0 MiB.*--shm-size", done.stderr)


@pytest.mark.grid(every=2)
@pytest.mark.parametrize("code", [1, 0])
def test_a_rank_that_leaves_before_the_rendezvous_is_named(launcher, code):
    script = f"""
        if rank == 1:
            sys.exit({code})
        import torch.distributed as dist
        dist.init_process_group("gloo")
    """
    done = launcher.run("-n", 2, launcher.script(script))
    assert done.returncode == 1
    assert re.search(rf"rank 1 \(.*\) exited with code {code}", done.stderr.splitlines()[-1])
    if code == 0:
        assert re.search(r"rank 0 .* is waiting at 127\.0\.0\.1:\d+", done.stderr)
        assert "in init_process_group" in done.stderr


STUCK = """
    def stuck_in_c():
        import ctypes
        mark(f"worker{rank}")
        while not os.path.exists("done.pid"):
            ctypes.PyDLL(None).usleep(200_000)  # keeps the interpreter's lock, as a collective may

    def stuck_in_python():
        mark(f"worker{rank}")
        wait_for("done")

    [stuck_in_c, stuck_in_python, sys.exit][rank]()
"""


# The launcher, but its deadline counts only once each rank is where the test wants it.
PATIENT = """
    from meshwright.cli import main
    from meshwright.launch.supervisor import Supervisor

    def timed_out(self, real=Supervisor._timed_out):
        stuck = os.path.exists("worker0.pid") and os.path.exists("worker1.pid")
        return real(self) and stuck and not self._ranks[2].outcome.running

    Supervisor._timed_out = timed_out
    main()
"""


def test_a_timeout_prints_every_stack(launcher):
    program = [launcher.python, launcher.script(PATIENT, "patient.py"), "launch"]
    flags = ["-n", 3, "--timeout", 0.5, "--max-restarts", 1]
    done = launcher.run(*flags, launcher.script(STUCK), program=program)
    _, _, first, second, *rest = done.stderr.split("meshwright: ")
    assert done.returncode == 124
    assert first.startswith("stack of rank 0") and "in stuck_in_c" in first
    assert second.startswith("stack of rank 1") and "in stuck_in_python" in second
    assert rest == [
        "timed out after 0.5 s\n",
        f"missing: rank 2 (host {HOST}, device cpu:0) exited with code 0 while others still ran\n",
    ]


@pytest.mark.parametrize("signum", [signal.SIGUSR1, signal.SIGQUIT])
def test_a_signal_prints_the_stacks_and_the_job_goes_on(launcher, signum):
    log = launcher.folder / "stderr"
    with log.open("w") as stderr:
        job = launcher.start("-n", 2, launcher.script(STUCK), stderr=stderr)
    launcher.marked("worker0", "worker1")
    job.send_signal(signum)
    eventually(lambda: "in stuck_in_python" in log.read_text(), "the stacks")
    launcher.release("done")
    assert launcher.finish(job).returncode == 0
    assert "in stuck_in_c" in log.read_text()


@pytest.mark.parametrize(("restarts", "code"), [(1, 4), (2, 0)])
def test_restarts(launcher, restarts, code):
    script = """
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        print("attempt", attempt)
        sys.exit(4 if attempt < 2 else 0)
    """
    done = launcher.run("--max-restarts", restarts, "--log-dir", "logs", launcher.script(script))
    assert done.returncode == code
    assert done.stderr.count("restarting the job") == restarts
    log = (launcher.folder / "logs/rank-0.log").read_text()
    assert re.findall(r"attempt (\d)", log) == [str(attempt) for attempt in range(restarts + 1)]
