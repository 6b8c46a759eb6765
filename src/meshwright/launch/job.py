"""What to run, as the caller states it."""

import math
import os
import signal
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from meshwright.errors import LaunchError

FRAMEWORKS = ("torch", "paddle", "mindspore")
STDOUT, STDERR = 1, 2  # torchrun's numbers, which add up
USUAL_GRACE_SECONDS = 30


def usual_grace_seconds() -> float:
    """torchrun's, so that a job has as long for its checkpoint under either launcher."""
    for name in ("PET_SHUTDOWN_TIMEOUT", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"):
        if text := os.environ.get(name, "").strip():
            if not text.replace(".", "", 1).isdecimal():
                raise LaunchError(f"{name}={text} is not a number of seconds. Correct it, or give --grace.")
            return float(text)
    return USUAL_GRACE_SECONDS


@dataclass(frozen=True, kw_only=True)
class Job:
    """A command and how many copies of it to run. The fields mirror the flags of `meshwright launch`."""

    command: Sequence[str]
    workers: int | None = None
    """On this node, or with `ray` in all. `None` is one for each accelerator, or 1 if there is none."""
    kind: str | None = None
    """`None` takes accelerators if there are any, and the CPU if not."""
    devices: Sequence[str] | None = None
    """Labels, as a mask would name them."""
    share_devices: bool = False
    """Workers may outnumber this machine's accelerators, and are then dealt out to them in turn."""
    framework: str = "torch"
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    passthrough: bool = False
    """Show rank 0's output byte for byte, and the other ranks' only if they fail."""
    bind_cores: bool = False
    """Give each worker its own share of the cores."""
    log_dir: Path | None = None
    timeout_seconds: float | None = None
    grace_seconds: float = field(default_factory=usual_grace_seconds)
    """How long a worker has between being told to stop and being killed."""
    stop_signals: Collection[int] = ()
    """Passed on to stop the job, like SIGINT, SIGTERM and SIGHUP."""
    failure_signal: int = signal.SIGTERM
    """What the other workers get when one has failed."""
    redirects: int | Mapping[int, int] = 0
    """The streams that go only to the logs, of all workers or by local rank: 1 stdout, 2 stderr, 3 both."""
    tee: int | Mapping[int, int] = 0
    """The streams that are shown whatever `redirects` says."""
    local_ranks_filter: Collection[int] | None = None
    """The only local ranks whose output is shown."""
    role: str = "default"
    virtual_local_rank: bool = False
    """Each worker sees only its own device, and its LOCAL_RANK is 0."""
    max_restarts: int = 0
    standalone: bool = False
    """Run on one node even if a scheduler has started this process as one of several."""
    nnodes: int = 1
    node_rank: int = 0
    master_addr: str | None = None
    master_port: int | None = None
    rdzv_endpoint: str | None = None
    """`HOST[:PORT]` of one node, where the launchers meet. That node becomes node 0."""
    rdzv_id: str | None = None
    rdzv_timeout_seconds: float = 600
    rdzv_is_host: bool | None = None
    """Whether the endpoint leads to this node. `None` goes by the node's addresses."""
    local_addr: str | None = None
    """Where the workers find this node if it hosts the rendezvous. `None` is where the launchers found it."""
    ray: str | None = None
    """A cluster's address, or `"local"` to start a private one."""
    ray_resource: str | None = None
    ray_share: float = 1
    ray_accelerator_type: str | None = None
    ray_wait_seconds: float = 20

    def __post_init__(self) -> None:
        on_ray = self.ray is not None
        requirements = [
            (self.command and not isinstance(self.command, str), "The command must be a list of arguments."),
            (
                self.workers is None or self.workers >= 1,
                f"A job needs at least 1 worker, not {self.workers}.",
            ),
            (self.devices is None or self.devices, "--devices is empty. Name some, or use --device cpu."),
            (
                self.framework in FRAMEWORKS,
                f"--framework {self.framework} is not one of {', '.join(FRAMEWORKS)}.",
            ),
            (
                all(name and "=" not in name for name in self.env),
                "--env takes NAME=VALUE, or a NAME to copy.",
            ),
            (
                self.timeout_seconds is None or 0 < self.timeout_seconds < math.inf,
                "--timeout must be above 0.",
            ),
            (0 <= self.grace_seconds < math.inf, "--grace must be 0 or more seconds."),
            (
                not {signal.SIGKILL, signal.SIGSTOP} & set(self.stop_signals),
                "--signals-to-handle: no process can handle SIGKILL or SIGSTOP. Leave them out.",
            ),
            (0 < self.rdzv_timeout_seconds < math.inf, "--rdzv-conf: join_timeout must be above 0."),
            (self.max_restarts >= 0, "--max-restarts must be 0 or more."),
            (self.nnodes >= 1, "--nnodes must be 1 or more."),
            (
                self.nnodes == 1 or not self.standalone,
                f"--standalone is for one node, but --nnodes is {self.nnodes}. Drop one of them.",
            ),
            (
                0 <= self.node_rank < self.nnodes,
                f"--node-rank {self.node_rank} is not between 0 and {self.nnodes - 1}. Is --nnodes right?",
            ),
            (0 <= (self.master_port or 0) < 65536, f"--master-port {self.master_port} is not a port number."),
            (self.nnodes == 1 or self.master_port != 0, "Several nodes need a fixed --master-port, not 0."),
            (self.ray != "", "--ray is empty. Give an address, or local."),
            (0 < self.ray_share <= 1, "--ray-share must be above 0 and at most 1."),
            (0 < self.ray_wait_seconds < math.inf, "--ray-wait must be above 0."),
            (not on_ray or self.nnodes == 1, "Ray chooses the nodes. Drop --nnodes, and give -n the total."),
            (not on_ray or self.devices is None, "Ray chooses the devices. Drop --devices, and use -n."),
            (not (on_ray and self.share_devices), "On Ray, use --ray-share in place of --share-devices."),
            (
                self.framework == "torch" or not self.virtual_local_rank,
                f"--virtual-local-rank is for torch: {self.framework} does not read LOCAL_RANK.",
            ),
            (
                self.framework == "torch" or not self.share_devices,
                f"--share-devices is for torch: {self.framework} takes a device for each worker.",
            ),
            (
                on_ray or (self.ray_resource, self.ray_share, self.ray_accelerator_type) == (None, 1, None),
                "--ray-resource, --ray-share and --ray-accelerator-type need --ray.",
            ),
        ]
        for met, complaint in requirements:
            if not met:
                raise LaunchError(complaint)

    def hidden_streams(self, local_rank: int) -> int:
        """Which of a worker's streams go only to its log."""
        if self.local_ranks_filter is not None and local_rank not in self.local_ranks_filter:
            return STDOUT | STDERR
        redirects, tee = (
            each if isinstance(each, int) else each.get(local_rank, 0) for each in (self.redirects, self.tee)
        )
        return redirects & ~tee
