"""Jobs on a real two-node Ray cluster, whose NPUs and GPUs are only declared."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.devices.machine import GPU_UUIDS, INHERITED, SLICE_UUIDS
from tests.launch.enclosure import beside, enclosed, listening, unroutable_sends
from tests.launch.helpers import PATIENCE_SECONDS, alive, by_rank, column, eventually

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="the ray extra is not installed")
LOST_NODE = r"first failure: rank \d .* is gone: .*Ray node (\w+)"


class Cluster:
    def __init__(self, process: subprocess.Popen):
        self.process = process
        started = self._answer()
        self.address, self.env = started["address"], started["env"]
        self.strays_at_start = unroutable_sends(process.pid)

    def ask(self, order, **argument):
        print(json.dumps([order, argument]), file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self):
        return json.loads(next(line for line in self.process.stdout if line.startswith("answer "))[7:])


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    env = {name: value for name, value in os.environ.items() if not INHERITED.match(name)}
    command = [*enclosed(), sys.executable, "-P", Path(__file__).with_name("ray_cluster.py")]
    folder = tmp_path_factory.mktemp("cluster")
    process = subprocess.Popen(
        command, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    try:
        yield Cluster(process)
    finally:
        process.communicate(timeout=PATIENCE_SECONDS)


@pytest.fixture
def cluster(running_cluster, launcher, machine):
    machine.set(**running_cluster.env)
    launcher.prefix = beside(running_cluster.process.pid)
    # The nodes do not inherit the launcher's environment, and must not find this host's real devices.
    hidden = [f"--env={name}" for name in ("MESHWRIGHT_SYSROOT", "PATH", "LD_LIBRARY_PATH")]
    running_cluster.flags = ["--ray", running_cluster.address, *hidden]
    return running_cluster


def test_positions_come_from_the_rank_within_the_node(cluster, launcher, machine):
    machine.device_files("davinci", [0, 1])
    machine.set(OMP_NUM_THREADS=3)
    workers = launcher.environments(*cluster.flags, "--ray-resource", "NPU")
    assert column(workers, "RANK") == ["0", "1", "2", "3"]
    assert column(workers, "LOCAL_RANK") == ["0", "1", "0", "1"]
    assert column(workers, "GROUP_RANK") == ["0", "0", "1", "1"]
    assert column(workers, "MESHWRIGHT_DEVICE") == ["ascend:0", "ascend:1"] * 2
    assert column(workers, "ASCEND_RT_VISIBLE_DEVICES") == ["0,1"] * 4
    assert column(workers, "OMP_NUM_THREADS") == ["3"] * 4
    first, _, second, _ = hosts = column(workers, "MESHWRIGHT_HOST_ID")
    assert hosts == [first, first, second, second] and first != second


def test_a_share_of_a_device_of_a_named_type(cluster, launcher):
    flags = ["--device", "ascend", "--ray-share", 0.5, "--ray-accelerator-type", "Ascend910B3"]
    workers = launcher.environments(*cluster.flags, *flags, "--framework", "paddle")
    assert column(workers, "FLAGS_selected_npus") == ["0", "0", "1", "1"]
    assert len(set(column(workers, "MESHWRIGHT_HOST_ID"))) == 1
    assert len(set(workers[0]["PADDLE_TRAINER_ENDPOINTS"].split(","))) == 4


def test_a_split_model_gives_the_one_process_result_across_nodes(cluster, launcher):
    script = """
        import torch
        import meshwright as mw

        mw.init()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 48), torch.nn.GELU(), torch.nn.Linear(48, 16))
        x = torch.randn(4, 16)
        with torch.no_grad():
            expected = model(x)
            whole = sum(weight.numel() for weight in model.parameters())
            split = mw.parallelize(model, args=(x,), strategy="tensor")
            error = (split(x) - expected).abs().max().item()
        share = sum(weight.numel() for weight in split.parameters()) / whole
        shared = sorted({line.split()[5] for line in open("/proc/self/maps") if "/dev/shm/" in line})
        host = os.environ["MESHWRIGHT_HOST_ID"]
        print(json.dumps({"error": error, "share": share, "host": host, "shm": shared}))
    """
    done = launcher.run(*cluster.flags, "--ray-resource", "NPU", "-n", 3, launcher.script(script))
    ranks = by_rank(done.stdout)
    assert done.returncode == 0, done.stderr
    assert "declare NPU but have no such device" in done.stderr
    assert len(ranks) == 3 and all(rank["error"] < 1e-5 and rank["share"] < 0.4 for rank in ranks)
    first, last = ranks[0], ranks[-1]
    assert first["host"] != last["host"] and not set(first["shm"]) & set(last["shm"])


def test_nothing_outlives_the_driver_and_a_rerun_is_scheduled(cluster, launcher):
    script = """
        sleeper(f"{sys.argv[1]}-daemon{rank}", start_new_session=True)
        mark(f"{sys.argv[1]}-worker{rank}")
        wait_for("never")
    """
    for signum, code in [(signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        flags = [*cluster.flags, "--device", "cuda", "--grace", 600]  # so the workers must really hear SIGINT
        job = launcher.start(*flags, launcher.script(script), signum.name)
        processes = launcher.marked(
            *(f"{signum.name}-{role}{n}" for role in ("worker", "daemon") for n in (0, 1))
        )
        actors = [worker.parent().parent() for worker in processes[:2]]
        job.send_signal(signum)
        assert launcher.finish(job).returncode == code
        eventually(lambda gone=(*processes, *actors): not any(map(alive, gone)), "the processes to end")
    eventually(lambda: cluster.ask("groups") == [], "the placement groups to go")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--device", "ascend", "-n", 5], ["asked: 5 NPU (5 workers", "available: 4 NPU", "NPU 2 free of 2"]),
        (["--ray-resource", "NPUs"], ["asked: 1 NPUs", "No node declares NPUs. Did you mean NPU"]),
    ],
)
def test_an_impossible_request_shows_asked_against_available(cluster, launcher, flags, expected):
    message = launcher.refusal(*cluster.flags, "--ray-wait", 1, *flags)
    assert [part for part in expected if part not in message] == []
    assert len(re.findall(r"\(127\.0\.0\.1, [0-9a-f]{12}\): ", message)) == 2
    eventually(lambda: cluster.ask("groups") == [], "the placement group to go")


def test_passthrough_and_refusal(cluster, launcher):
    script = r"""
        from meshwright.launch import refuse
        os.write(1, b"tok")
        wait_for("seen")
        refuse("prompt too long")
    """
    job = launcher.start_job(
        script, f"workers=2, kind='cpu', passthrough=True, ray={cluster.address!r}", bufsize=0
    )
    assert job.stdout.read(3) == b"tok"
    launcher.release("seen")
    done = launcher.finish(job)
    assert (done.returncode, done.stdout, done.stderr) == (2, "", "meshwright: prompt too long\n")


@pytest.mark.exhaustive
def test_a_lost_node_is_named_and_the_job_restarts_from_the_shipped_script(cluster, launcher):
    launcher.script("GREETING = 'shipped'", "project/parts/words.py")
    script = """
        from parts.words import GREETING
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(json.dumps([attempt, GREETING, os.environ["MESHWRIGHT_HOST_ID"]]))
        sleeper(f"daemon{attempt}{rank}", start_new_session=True)
        mark(f"worker{attempt}{rank}")
        wait_for("never")
    """
    flags = ["--ray-resource", "slot", "-n", 2, "--ray-wait", PATIENCE_SECONDS, "--max-restarts", 1]
    job = launcher.start(*cluster.flags, *flags, launcher.script(script, "project/train.py"))
    eventually(lambda: cluster.ask("groups") == ["PENDING"], "the request")
    shutil.rmtree(launcher.folder / "project")  # from here on, only the launcher has the files

    survivor, lost = cluster.ask("add", slot=1), []
    for attempt, graceful in enumerate([True, False]):
        lost.append(cluster.ask("add", slot=1))
        processes = launcher.marked(*(f"{role}{attempt}{n}" for role in ("worker", "daemon") for n in (0, 1)))
        cluster.ask("remove", node=lost[-1], graceful=graceful)
        eventually(lambda gone=processes: not any(map(alive, gone)), "the processes of both nodes to end")
    done = launcher.finish(job)
    cluster.ask("remove", node=survivor, graceful=True)

    assert done.returncode == 1
    assert re.findall(LOST_NODE, done.stderr) == lost, done.stderr
    assert {("0", "shipped", survivor), ("1", "shipped", survivor)} <= set(map(tuple, by_rank(done.stdout)))


def test_the_node_is_named_when_its_actor_outlives_the_reaper(cluster, launcher):
    """The order in which a node's processes may be heard to end when it dies."""
    script = "print(json.dumps([os.environ['MESHWRIGHT_HOST_ID']])); mark('worker'); wait_for('never')"
    job = launcher.start(*cluster.flags, "--device", "cpu", "-n", 1, launcher.script(script))
    [worker] = launcher.marked("worker")
    worker.parent().kill()
    done = launcher.finish(job)
    assert done.returncode == 1
    [[node]] = by_rank(done.stdout)
    assert re.findall(LOST_NODE, done.stderr) == [node]
    eventually(lambda: not alive(worker), "the worker to end")


@pytest.mark.exhaustive
def test_calls_that_ray_reports_as_unavailable_are_repeated_and_no_output_is_lost(cluster, launcher, machine):
    """Ray's own switch for tests drops some of the launcher's requests, and some of the answers."""
    faults = {
        "num_failures": 12,
        "req_failure_prob": 10,
        "resp_failure_prob": 25,
        "in_flight_failure_prob": 0,
    }
    machine.set(RAY_testing_rpc_failure=json.dumps({"CoreWorkerService.grpc_client.PushTask": faults}))
    script = launcher.script("for number in range(100): print(number); time.sleep(0.02)")
    done = launcher.run(*cluster.flags, "--device", "cpu", "-n", 1, script)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^\[rank 0 \S+\] (\d+)$", done.stdout) == [str(number) for number in range(100)]


def test_rays_out_of_memory_error_keeps_its_cause():
    code = """if True:
        from ray.exceptions import OutOfMemoryError
        from meshwright.launch.cluster.remote_group import _cause
        print(_cause(OutOfMemoryError(
            "Task was killed due to the node running low on memory.\\nMemory on the node was 15GB / 16GB\\n"
            "Top 10 memory users:\\n1 python\\nTo disable worker killing, set a variable."
        )))
    """
    cause = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert (
        cause == "Task was killed due to the node running low on memory. Memory on the node was 15GB / 16GB\n"
    )


def test_an_address_where_nothing_answers(cluster, launcher):
    silent = cluster.env["RAY_USAGE_STATS_REPORT_URL"].removeprefix("http://").rstrip("/")
    assert f"No Ray cluster answers at {silent}" in launcher.refusal("--ray", silent)


def test_a_cluster_of_ours_tries_no_other_host(cluster):
    if not enclosed():
        pytest.skip("counting stray packets needs a network namespace")
    assert cluster.strays_at_start == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(("signum", "code"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_a_private_cluster_ends_with_its_launcher(launcher, signum, code):
    launcher.prefix = enclosed()
    job = launcher.start("--ray", "local", launcher.script("mark('worker'); wait_for('never')"))
    [worker] = launcher.marked("worker")
    family = [worker, *psutil.Process(job.pid).children(recursive=True)]
    os.killpg(job.pid, signum)
    assert launcher.finish(job).returncode == code
    eventually(lambda: not any(map(alive, family)), "Ray to end")


def test_a_private_cluster_stays_on_loopback_and_leaves_nothing(launcher, machine):
    machine.device_files("davinci", range(4))
    machine.set(ASCEND_RT_VISIBLE_DEVICES="1,3", HOME=launcher.folder, https_proxy="http://127.0.0.1:9")
    launcher.prefix = enclosed()
    script = "print(json.dumps(dict(os.environ))); mark(rank); wait_for('done')"
    job = launcher.start("--ray", "local", launcher.script(script))
    launcher.marked(0, 1)
    family = psutil.Process(job.pid).children(recursive=True)
    assert listening(job.pid) == {"127.0.0.1"}
    assert not enclosed() or unroutable_sends(job.pid) == 0
    launcher.release("done")

    done = launcher.finish(job)
    workers = by_rank(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert column(workers, "ASCEND_RT_VISIBLE_DEVICES") == ["1,3"] * 2
    assert column(workers, "MESHWRIGHT_DEVICE") == ["ascend:0", "ascend:1"]
    assert (workers[0]["HOME"], workers[0]["https_proxy"]) == (str(launcher.folder), "http://127.0.0.1:9")
    assert not (launcher.folder / ".ray").exists()
    eventually(lambda: not any(map(alive, family)), "Ray's processes to end")
    if not enclosed():
        pytest.skip("the rest has passed, but counting stray packets needs a network namespace")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "variable", "inherited", "masks", "local_ranks"),
    [
        ("cambricon", "MLU_VISIBLE_DEVICES", "4,5", ["4,5"] * 2, "01"),
        ("amd", "ROCR_VISIBLE_DEVICES", "4,5", ["4,5"] * 2, "01"),
        ("cuda", "CUDA_VISIBLE_DEVICES", None, [*SLICE_UUIDS, GPU_UUIDS[1]], "000"),
    ],
)
def test_a_private_cluster_deals_out_the_devices_that_are_visible(
    launcher, machine, kind, variable, inherited, masks, local_ranks
):
    if kind == "cambricon":
        machine.device_files("cambricon_dev", range(6))
    elif kind == "amd":
        machine.amd(6)
    else:
        machine.nvidia(2, sliced=True)
    machine.set(**{variable: inherited})
    launcher.prefix = enclosed()
    workers = launcher.environments("--ray", "local")
    assert [{name: env[name] for name in env if name.endswith("_VISIBLE_DEVICES")} for env in workers] == [
        {variable: mask} for mask in masks
    ]
    assert column(workers, "LOCAL_RANK") == list(local_ranks)
    assert column(workers, "MESHWRIGHT_DEVICE") == [f"{kind}:{index}" for index in local_ranks]
