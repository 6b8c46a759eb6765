"""Accelerate's wrapper of an optimizer, with the state dict that one device would have."""

from __future__ import annotations

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from meshwright.training.whole_state import load_whole_optimizer_state, whole_optimizer_state
from meshwright.weights.shard import shard_in


class WholeStateOptimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: Any, scaler: Any) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._pending: Any = None
        """State that waits for the first step, since the model may be split before then."""
        if optimizer.state and not self._has_shards():
            self.load_state_dict(optimizer.state_dict())

    def state_dict(self, keeps: bool = True) -> dict[str, Any]:
        """Every rank must call this. One that `keeps` nothing only helps to gather."""
        saved = whole_optimizer_state(self.optimizer, keeps)
        return saved if self._pending is None else {**saved, "state": self._pending}

    def load_state_dict(self, state_dict: Any) -> None:
        self._pending = None if self._has_shards() else state_dict["state"]
        now = state_dict if self._pending is None else {**state_dict, "state": {}}
        load_whole_optimizer_state(self.optimizer, now)

    def step(self, closure: Any = None) -> None:
        if self._pending is not None:
            state, self._pending = self._pending, None
            load_whole_optimizer_state(self.optimizer, {**self.optimizer.state_dict(), "state": state})
        super().step(closure)

    def _has_shards(self) -> bool:
        return any(shard_in(each) for group in self.param_groups for each in group["params"])
