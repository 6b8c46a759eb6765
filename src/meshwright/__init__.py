"""Run an unmodified PyTorch model across any number of devices of any vendor.

Names are imported on first use, so that the launcher starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from meshwright.errors import MeshwrightError

if TYPE_CHECKING:
    from meshwright.capture.annotations import shard_op, shard_tensor
    from meshwright.checking.simulate import simulate
    from meshwright.checking.verify import verify
    from meshwright.distributed.init import device, init, rank, world_size
    from meshwright.hf.pretrained import from_pretrained
    from meshwright.hf.trainers.accelerator import Accelerator
    from meshwright.hf.trainers.trainer import Trainer, trainer_class
    from meshwright.planning.plan import Plan, plan
    from meshwright.runtime.module import plan_of, program_of
    from meshwright.runtime.parallelize import parallelize
    from meshwright.runtime.shard_tensor import local, whole
    from meshwright.runtime.state_dict import full_state_dict
    from meshwright.sharding.dist_op import DistOp
    from meshwright.sharding.mesh import Mesh
    from meshwright.sharding.rules.custom import register_rule
    from meshwright.training.checkpoints.loading import load
    from meshwright.training.checkpoints.saving import save
    from meshwright.training.clipping import clip_grad_norm_
    from meshwright.training.data import data_shard
    from meshwright.training.step import forward_backward

__version__ = "0.1.0"

_HOMES = {
    "Accelerator": "hf.trainers.accelerator",
    "DistOp": "sharding.dist_op",
    "Mesh": "sharding.mesh",
    "Plan": "planning.plan",
    "Trainer": "hf.trainers.trainer",
    "clip_grad_norm_": "training.clipping",
    "data_shard": "training.data",
    "device": "distributed.init",
    "forward_backward": "training.step",
    "from_pretrained": "hf.pretrained",
    "full_state_dict": "runtime.state_dict",
    "init": "distributed.init",
    "load": "training.checkpoints.loading",
    "local": "runtime.shard_tensor",
    "parallelize": "runtime.parallelize",
    "plan": "planning.plan",
    "plan_of": "runtime.module",
    "program_of": "runtime.module",
    "rank": "distributed.init",
    "register_rule": "sharding.rules.custom",
    "save": "training.checkpoints.saving",
    "shard_op": "capture.annotations",
    "shard_tensor": "capture.annotations",
    "simulate": "checking.simulate",
    "trainer_class": "hf.trainers.trainer",
    "verify": "checking.verify",
    "whole": "runtime.shard_tensor",
    "world_size": "distributed.init",
}
__all__ = [
    "Accelerator",
    "DistOp",
    "Mesh",
    "MeshwrightError",
    "Plan",
    "Trainer",
    "clip_grad_norm_",
    "data_shard",
    "device",
    "forward_backward",
    "from_pretrained",
    "full_state_dict",
    "init",
    "load",
    "local",
    "parallelize",
    "plan",
    "plan_of",
    "program_of",
    "rank",
    "register_rule",
    "save",
    "shard_op",
    "shard_tensor",
    "simulate",
    "trainer_class",
    "verify",
    "whole",
    "world_size",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshwright' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"meshwright.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
