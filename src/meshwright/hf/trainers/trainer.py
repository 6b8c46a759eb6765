"""transformers' `Trainer` and its subclasses, on a split model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import transformers

from meshwright.capture.patching import replaced
from meshwright.distributed.init import current_job
from meshwright.errors import MeshwrightError
from meshwright.hf.fine_tuning import for_trainer
from meshwright.hf.trainers import loss_only, trl
from meshwright.hf.trainers.accelerator import Accelerator
from meshwright.hf.trainers.arguments import in_trainer, of_one_process
from meshwright.hf.trainers.checkpoints import Checkpoints
from meshwright.hf.trainers.named_models import lazy_model
from meshwright.hf.trainers.splitting import OPTIONS, batch_parts
from meshwright.runtime.shard_tensor import reducing_wholes

T = TypeVar("T", bound=type)
_STEPS = ("training_step", "compute_loss")


class _OfTrainer(Accelerator):
    """The trainer's arguments size the batches, with a part for each rank that the batch is split over."""

    _is_of_trainer = True


class _InStep:
    """Every rank runs a step alike, so a penalty or a norm in it can be that of the whole weights."""

    def __init__(self, step: Any) -> None:
        self.__wrapped__ = step

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with reducing_wholes():
            return self.__wrapped__(*args, **kwargs)


class _Splitting(Checkpoints):
    """Comes before the trainer's own class."""

    _meshwright_knows_shards = True
    args: Any

    def __init__(self, model: Any = None, *args: Any, **options: Any) -> None:
        kinds = type(self).__mro__[type(self).__mro__.index(_Splitting) + 1 :]
        taken = {name for each in kinds for name in inspect.signature(each.__init__).parameters}  # type: ignore[misc]
        self._split_options = {name: options.pop(name) for name in OPTIONS - taken if name in options}
        self._loading: dict[str, Any] = {}
        if isinstance(model, str | os.PathLike):
            self._loading = {name: options.pop(name) for name in options.keys() - taken}
            if self._split_options.get("precision") and "torch_dtype" not in self._loading:
                self._loading.setdefault("dtype", torch.float32)
            model = os.fspath(model) if trl.is_of_trl(type(self)) else lazy_model(model, self._loading)
        view = functools.partial(_viewed, batch_parts(current_job(), self._split_options, model))
        with self._as_one_process():
            super().__init__(for_trainer(model), *map(view, args), **{k: view(v) for k, v in options.items()})
        self._train_batch_size = self.args.train_batch_size

    def create_accelerator_and_postprocess(self) -> None:
        make = functools.partial(_OfTrainer, **self._split_options)
        with replaced(transformers.trainer, "Accelerator", make):
            super().create_accelerator_and_postprocess()
        self._adopt(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        self._adopt(model := for_trainer(super().call_model_init(*args, **kwargs)))
        return model

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process():
            result = super().train(*args, **kwargs)
        self.accelerator.wait_for_everyone()
        return result

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._as_one_process():
            return super().predict(*args, **kwargs)

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        step = super().training_step
        if self._needs_only_loss() and loss_only.core_of(model) is not None:
            return loss_only.step(self, model, lambda probe: step(probe, *args, **kwargs))
        return step(model, *args, **kwargs)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """The steps are wrapped on the instance, so that those of a subclass of ours are too."""
        with in_trainer(), trl.adapting(type(self), self._loading), contextlib.ExitStack() as stack:
            for name in ("training_step", "prediction_step"):
                if name not in vars(self):
                    stack.enter_context(replaced(self, name, _InStep(getattr(self, name))))
            yield

    def _adopt(self, model: Any) -> None:
        if model is not None:
            self.accelerator.adopt(model)
        self.args = of_one_process(self.args, self.accelerator.batch_parts)

    def _needs_only_loss(self) -> bool:
        others = (each for each in type(self).__mro__ if each not in (_Splitting, transformers.Trainer))
        found = (vars(each).get(name) for each in (self, *others) for name in _STEPS)
        is_overridden = any(each and not isinstance(each, _InStep) for each in found)
        return not (is_overridden or self.compute_loss_func or self.label_smoother)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super()._get_dataloader(*args, **kwargs)
        if "rank" in (seeding := getattr(loader.worker_init_fn, "keywords", {})):
            seeding["rank"] = 0  # the workers of all ranks make the same batches
        return loader

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """Only its shards go there."""


def _viewed(parts: int, argument: Any) -> Any:
    is_arguments = isinstance(argument, transformers.TrainingArguments)
    return of_one_process(argument, parts) if is_arguments else argument


@functools.cache
def trainer_class(kind: T) -> T:
    """The subclass of `kind`, itself a subclass of transformers' `Trainer`, that splits its model.

    It also takes a name as its model, and the options of `from_pretrained`.
    """
    if not (isinstance(kind, type) and issubclass(kind, transformers.Trainer)):
        raise MeshwrightError(f"trainer_class takes a subclass of transformers' Trainer, not {kind!r}.")
    if issubclass(kind, _Splitting):
        return kind
    of_trl = [trl.PrecomputesOnEveryRank] * hasattr(kind, "_precompute_ref_logps")
    return type(kind.__name__, (_Splitting, *of_trl, kind), {"__module__": "meshwright"})  # type: ignore[return-value]


Trainer = trainer_class(transformers.Trainer)
