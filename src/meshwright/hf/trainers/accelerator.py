"""Accelerate's `Accelerator`, for which the ranks of a job together are one process with a split model.

Every rank sees every batch and gets the same outputs, so there is nothing to gather or to average. The ranks
differ only in which of them logs and writes.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import accelerate
import torch
from accelerate.state import AcceleratorState, PartialState

from meshwright.capture.patching import replaced
from meshwright.distributed.init import current_job
from meshwright.distributed.world import WAIT_SECONDS, World
from meshwright.errors import DeviceError, PlanError, ShardingError
from meshwright.hf.fine_tuning import SplitPeftModel, is_peft_model
from meshwright.hf.trainers.gathering import note_latest
from meshwright.hf.trainers.loaders import widened
from meshwright.hf.trainers.optimizer import WholeStateOptimizer
from meshwright.hf.trainers.splitting import Splitter
from meshwright.runtime.deferred import is_deferred
from meshwright.runtime.module import SplitModule, engine_of, giving_shards, mix_in
from meshwright.runtime.shared_rng import draw_as_first_rank
from meshwright.training.clipping import clip
from meshwright.training.data import OF_TRAINER, data_shard
from meshwright.training.whole_state import use_whole_state_dicts, whole_weights
from meshwright.weights.names import named_weights
from meshwright.weights.shard import shard_in
from meshwright.weights.spill import spilling_to

_OTHER_PARALLELISM = ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")


class Accelerator(accelerate.Accelerator):
    """Besides Accelerate's arguments it takes the options of `parallelize`, for the models that it splits."""

    _meshwright_knows_shards = True
    _is_of_trainer = False
    flag_tensor: Any

    def __init__(self, *args: Any, **options: Any) -> None:
        signature = inspect.signature(accelerate.Accelerator)
        own = {name: options.pop(name) for name in signature.parameters if name in options}
        given = signature.bind(*args, **own).arguments
        self._world = world = current_job()
        self._splitter = Splitter(world, options, is_per_device=self._is_of_trainer)
        self._loader_parts: set[int] = set()
        self._split: list[Any] = []
        self._keeps = True
        _refuse_other_parallelism(given.get(name) and name for name in _OTHER_PARALLELISM)
        _join(world, bool(given.get("cpu")))
        super().__init__(*args, **own)
        _refuse_other_parallelism(getattr(self.state, name, None) and name for name in _OTHER_PARALLELISM)
        self.state.device = world.device
        self._splitter.compiles |= self.state.dynamo_plugin.backend != "NO"
        note_latest(self)
        draw_as_first_rank(world)

    @property
    def num_processes(self) -> int:
        return 1

    @property
    def process_index(self) -> int:
        return 0

    @property
    def dispatch_batches(self) -> bool:
        return False

    @property
    def batch_parts(self) -> int:
        """How many ranks' batches make up one, as `data_shard` counts them."""
        return 1 if self.split_batches else self._splitter.data_shard()[1]

    def adopt(self, model: Any, trains: bool = True) -> None:
        """Sees to it that the model is split by its first call. Every rank must call this."""
        core = model.get_base_model() if is_peft_model(model) else model
        cores = [each for each in model.modules() if isinstance(each, SplitModule) or is_deferred(each)]
        if is_peft_model(model):
            mix_in(model, SplitPeftModel)
        if not cores:
            self._splitter.defer(core, trains, self.autocast, self._note_split)
        for each in cores:
            if isinstance(each, SplitModule) and each not in self._split:
                self._note_given(each)
        if trains and (self._is_of_trainer or not cores):
            setattr(core, OF_TRAINER, self._splitter.data_shard())
        inside = {id(weight) for each in cores or [core] for weight in named_weights(each).values()}
        for weight in named_weights(model).values():
            if id(weight) not in inside:
                weight.data = self._world.agreed(weight.data).to(self.device)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for each in args:  # the models say how large a loader's batches are
            if isinstance(each, torch.nn.Module):
                self.adopt(each)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        self.adopt(model, not evaluation_mode)
        if model not in self._models:
            self._models.append(model)
        if not is_deferred(model):
            self._add_autocast(model)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if not isinstance(optimizer, WholeStateOptimizer):
            optimizer = WholeStateOptimizer(optimizer, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        prepared.split_batches = True  # or it would step once for each rank
        return prepared

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            data_loader = widened(data_loader, 1 if self._is_of_trainer else self.batch_parts)
            self._loader_parts.add(self.batch_parts)
            self._splitter.takes_whole_inputs = True
            for each in self._split:
                each._meshwright_dispatcher.take_whole_inputs()
        prepared = super().prepare_data_loader(data_loader, *args, **kwargs)
        if self._world.size > 1 and "torch" not in (prepared.rng_types or ()):
            prepared.rng_types = [*(prepared.rng_types or ()), "torch"]  # all ranks shuffle alike
        return prepared

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if (shard := next(filter(None, map(shard_in, parameters)), None)) is None:
            return super().clip_grad_norm_(parameters, max_norm, norm_type)
        self.unscale_gradients()
        return clip(self._world, shard.mesh, parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        return tensor

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        note_latest(self)
        return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        note_latest(self)
        return super().reduce(*args, **kwargs)

    def check_trigger(self) -> bool:
        is_set, self.flag_tensor = bool(self.flag_tensor), None
        return any(each for (each,) in self._world.sync_call("check_trigger", is_set))

    @contextlib.contextmanager
    def split_between_processes(self, inputs: Any, apply_padding: bool = False) -> Iterator[Any]:
        yield inputs

    def wait_for_everyone(self) -> None:
        self._world.numbers(0)

    def end_training(self) -> None:
        """The job goes on until the process ends, since the model needs it."""
        for tracker in self.trackers:
            tracker.finish()
        self.wait_for_everyone()

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        with giving_shards():
            state = (self.unwrap_model(model) if unwrap else model).state_dict(keep_vars=True)
        weights = {name: each for name, each in state.items() if isinstance(each, torch.Tensor)}
        state.update(whole_weights(self._world, weights, "get_state_dict", self._keeps))
        return state

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        with self._writing("save_model"), spilling_to(save_directory):
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._writing("save_state"), spilling_to(output_dir or self.project_dir or "."):
            return super().save_state(output_dir, *args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Every rank has the random state of rank 0, so any number of ranks can go on from it."""
        with mapping_files(), giving_shards(), replaced(self.state, "process_index", 0):
            super().load_state(*args, **{"map_location": "cpu"} | kwargs)

    @contextlib.contextmanager
    def _writing(self, call: str) -> Iterator[None]:
        """Only a rank that writes keeps what is gathered."""
        self._world.require_all_ranks(call, WAIT_SECONDS)
        on_each_node = self.project_configuration.save_on_each_node
        keeps = self.is_local_main_process if on_each_node else self.is_main_process
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(self, "_keeps", keeps))
            for each in self._optimizers:
                stack.enter_context(replaced(each, "state_dict", functools.partial(each.state_dict, keeps)))
            if not keeps:
                stack.enter_context(replaced(self, "get_state_dict", self._helping(self.get_state_dict)))
            yield
        self.wait_for_everyone()

    @staticmethod
    def _helping(gather: Any) -> Any:
        return lambda *args, **kwargs: (gather(*args, **kwargs), {})[1]

    def _note_given(self, model: Any) -> None:
        engine = engine_of(model)
        self._splitter.require_agreement(engine)
        self._note_split(model)
        if (parts := data_shard(model)[1]) > 1 and self._loader_parts - {parts} and not self.split_batches:
            raise ShardingError(
                "A data loader was prepared before this model, whose local inputs make its batches larger. "
                "Prepare the model first, or both in one call."
            )

    def _note_split(self, model: Any) -> None:
        self._split.append(model)
        self._splitter.note(engine_of(model))
        use_whole_state_dicts(model)
        if self._loader_parts:
            model._meshwright_dispatcher.take_whole_inputs()
        if model in self._models:
            self._add_autocast(model)

    def _add_autocast(self, model: Any) -> None:
        """Accelerate's own way to prepare a model that it neither moves nor wraps."""
        with replaced(self, "_models", []):
            super().prepare_model(model, device_placement=False, evaluation_mode=True)
        model._is_accelerate_prepared = True


def mapping_files() -> Any:
    """`torch.load` then reads only the parts that a rank takes."""
    from torch.utils.serialization import config

    return config.patch({"load.mmap": True})  # type: ignore[attr-defined]


def _refuse_other_parallelism(names: Iterable[Any]) -> None:
    for name in filter(None, names):
        raise PlanError(
            f"A {name} is set, and Meshwright splits the model itself. Leave out the settings of DeepSpeed, "
            "FSDP and Megatron, and choose with strategy= instead."
        )


def _join(world: World, wants_cpu: bool) -> None:
    """Accelerate finds the other CPU ranks only if it is told to use the CPU."""
    is_cpu = world.device.type == "cpu"
    if wants_cpu and not is_cpu:
        raise DeviceError(
            f"The script asks for the CPU, and this rank has {world.device}. Launch it with --device cpu."
        )
    state = PartialState(cpu=is_cpu)
    for as_cpu in (is_cpu, True):  # the second is for a kind of device that Accelerate does not know
        if (state.num_processes, state.device.type) != (world.size, world.device.type):
            AcceleratorState._reset_state(reset_partial_state=True)
            state = PartialState(cpu=as_cpu)
    state.device = world.device
    if not is_cpu:
        torch.get_device_module(world.device).set_device(world.device.index)
