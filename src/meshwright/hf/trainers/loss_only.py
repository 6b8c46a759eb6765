"""A training step that needs nothing of the model but its loss.

`forward_backward` then serves it, which gathers no logits and runs micro-batches and pipelines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from meshwright.hf.fine_tuning import is_peft_model
from meshwright.runtime.deferred import is_deferred, split_now
from meshwright.runtime.module import SplitModule
from meshwright.training.step import forward_backward


def core_of(model: Any) -> Any:
    """The model that is split, if calling `model` is no more than calling that."""
    if is_peft_model(model) and not isinstance(model, SplitModule):
        configs = model.peft_config.values()
        if not all(
            e.peft_type == "LORA" and not getattr(e, "alora_invocation_tokens", None) for e in configs
        ):
            return None
        model = model.get_base_model()
    wrapped = vars(model).get("forward") and not hasattr(model, "_original_forward")  # Accelerate's autocast
    return model if is_deferred(model) or (isinstance(model, SplitModule) and not wrapped) else None


def step(trainer: Any, model: Any, training_step: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """The trainer's own step runs first, on a loss of 1. That shows the inputs and the loss's scale."""
    probe, core = _Probe(model, trainer.args.device), core_of(model)
    logged_scale = training_step(probe)
    assert probe.loss.grad is not None
    with trainer.accelerator.autocast():
        if is_deferred(core):
            split_now(core, ((), probe.inputs))
        loss = forward_backward(core, loss_scale=float(probe.loss.grad), **probe.inputs)
    return logged_scale * loss.reshape(())


class _Probe:
    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.train = model.train
        self.loss = torch.ones((), device=device, requires_grad=True)
        self.inputs: dict[str, Any] = {}

    def __call__(self, **inputs: Any) -> dict[str, torch.Tensor]:
        self.inputs = inputs
        return {"loss": self.loss.clone()}
