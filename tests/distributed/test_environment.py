"""Which job a process joins, from a launcher's or a scheduler's variables."""

import json
import os
import socket
import subprocess
import sys
import textwrap

import pytest

from meshwright.distributed.environment import Membership, device_position, membership
from meshwright.errors import LaunchError
from tests.devices.machine import INHERITED
from tests.launch.helpers import batch_script, srun_task

MASTER = {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}
MPIRUN = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "4"}


def place(env):
    found = membership(env)
    return found.rank, found.size, found.address, found.port


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("gpu[01-02]", "gpu01"),
        ("gpu[007,009-012],login", "gpu007"),
        ("a.example,b[1-2]", "a.example"),
        ("rack[1-2]-node[3,5]-ib", "rack1-node3-ib"),
    ],
)
def test_sruns_tasks_agree_on_the_first_host_and_a_port(hosts, first):
    places = [place(srun_task(rank, [2, 1], hosts)) for rank in range(3)]
    assert places == [(rank, 3, first, places[0][3]) for rank in range(3)]
    assert 1024 < places[0][3] < 32768


def test_the_step_counts_and_not_the_allocation():
    allocation = {"SLURM_JOB_NODELIST": "gpu[1-8]", "SLURM_JOB_NUM_NODES": "8", "SLURM_NTASKS": "64"}
    assert place(srun_task(1, [1, 1], "gpu[5-6]") | allocation)[:3] == (1, 2, "gpu5")
    assert place(srun_task(1, [2], "gpu5") | allocation)[:3] == (1, 2, "127.0.0.1")


def test_steps_and_jobs_side_by_side_have_ports_of_their_own():
    ids = [{"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(8) for step in range(8)]
    assert len({membership(srun_task(0, [2]) | each).port for each in ids}) == 64


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (srun_task(1, [2]) | MASTER, (1, 2)),
        (srun_task(1, [2]) | MASTER | {"WORLD_SIZE": "2"}, (1, 2)),
        (srun_task(1, [2]) | MASTER | {"PMI_RANK": "1", "PMI_SIZE": "2", "PMIX_RANK": "1"}, (1, 2)),
        (srun_task(1, [1, 1]) | MASTER | {"RANK": "5", "WORLD_SIZE": "8"}, (5, 8)),
        (srun_task(0, [1, 1]) | MASTER | MPIRUN, (1, 4)),  # mpirun starts its daemons with srun
        (batch_script() | MASTER | {"PMI_RANK": "2", "PMI_SIZE": "3"}, (2, 3)),
    ],
)
def test_whose_numbers_count(env, expected):
    assert place(env) == (*expected, "head", 1234)


@pytest.mark.parametrize(
    "env",
    [
        {},
        MASTER,
        {"RANK": "0", "LOCAL_RANK": "-1"},
        batch_script() | MASTER,
        srun_task(0, [1]),
        srun_task(0, [4]) | {"SLURM_STEP_ID": "4294967290"},  # salloc's shell
        srun_task(3, [4]) | {"WORLD_SIZE": "1"},
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
        {"JOB_COMPLETION_INDEX": "3"},
    ],
)
def test_a_job_of_one(env):
    assert membership(env) == Membership()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (MPIRUN, "Open MPI .* nothing gives MASTER_ADDR or MASTER_PORT. Give every process rank 0's host"),
        ({"PMIX_RANK": "0"} | MASTER, "nothing gives WORLD_SIZE"),
        ({"PET_NNODES": "1:4"}, "PET_NNODES=1:4.*Use `meshwright launch`"),
        ({"JOB_COMPLETION_INDEX": "0"} | MASTER, "its place in the job is unknown"),
        (srun_task(0, [2]) | {"WORLD_SIZE": "8"}, "does not fit WORLD_SIZE=8"),
        (srun_task(0, [1, 1]) | {"SLURM_DISTRIBUTION": "arbitrary"}, "nothing gives MASTER_ADDR"),
        (batch_script() | {"SLURM_PROCID": "1"}, "SLURM_PROCID=1 without SLURM_STEP_ID"),
        ({"WORLD_SIZE": "2"} | MASTER, "nothing gives RANK"),
        ({"RANK": "0"} | MASTER, "nothing gives WORLD_SIZE"),
        ({"LOCAL_RANK": "1"}, "has LOCAL_RANK=1"),
        ({"RANK": "2", "WORLD_SIZE": "2"} | MASTER, "not among a job's 2 ranks"),
        (srun_task(0, [2]) | {"MASTER_PORT": "x"}, "MASTER_PORT holds 'x'"),
    ],
)
def test_a_job_that_cannot_be_joined_is_refused(env, message):
    with pytest.raises(LaunchError, match=message):
        membership(env)


@pytest.mark.parametrize(
    ("env", "visible", "position"),
    [
        (srun_task(3, [2, 2]), 2, 1),
        (srun_task(3, [2, 2]), 1, 0),  # --gpus-per-task 1
        (srun_task(3, [2, 2]) | {"LOCAL_RANK": "0"}, 2, 1),  # exported by the batch script
        (srun_task(1, [1, 1]) | {"LOCAL_RANK": "3"}, 4, 3),  # a worker that the task has spawned
        (srun_task(1, [2]) | {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "0"}, 2, 0),
        ({"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}, 2, 2),
    ],
)
def test_the_ranks_device(env, visible, position):
    assert device_position(env, visible) == position


@pytest.mark.exhaustive
def test_sruns_tasks_reduce_together_and_their_children_do_not_join(tmp_path):
    script = """
        import json, multiprocessing, os, subprocess, sys
        import torch
        import meshwright as mw

        def tell(queue):
            queue.put([mw.rank(), mw.world_size()])

        if __name__ == "__main__":
            mw.init()
            total = torch.tensor([mw.rank() + 1.0])
            torch.distributed.all_reduce(total)
            said = [mw.rank(), total.item(), os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]]
            if mw.rank() == 1:
                spawning = multiprocessing.get_context("spawn")
                queue = spawning.SimpleQueue()
                child = spawning.Process(target=tell, args=(queue,))
                child.start()
                child.join()
                tool = [sys.executable, "-c", "import meshwright as mw; print(mw.world_size())"]
                said += [queue.empty() or queue.get(), int(subprocess.check_output(tool).split()[-1])]
            print(json.dumps(said))
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(script))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    env = {name: value for name, value in os.environ.items() if not INHERITED.match(name)}
    env |= {"MESHWRIGHT_DEVICE": "cpu", "MASTER_PORT": port}
    command = [sys.executable, tmp_path / "task.py"]
    tasks = [subprocess.Popen(command, env=env | srun_task(n, [2]), stdout=subprocess.PIPE) for n in (0, 1)]
    try:
        said = [json.loads(task.communicate(timeout=120)[0].splitlines()[-1]) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    assert [task.returncode for task in tasks] == [0, 0]
    assert said == [[0, 3.0, "0", "2"], [1, 3.0, "1", "2", [1, 2], 1]]
