"""Random numbers in training: shards draw different ones, replicas the same, and a seed repeats them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from meshwright.sharding.sizes import Symbol

SEED = Symbol(1_000_000)
"""Given with the sizes of a call, and equal on all ranks."""


def seeded(
    body: Callable[..., Any], tensors: Sequence[torch.Tensor], seed: int, salt: int, device: torch.device
) -> Any:
    """`salt` tells operators and shards apart. The user's own stream of numbers is left as it is."""
    with restoring(device):
        source: Any = torch.default_generator if device.type == "cpu" else torch.get_device_module(device)
        source.manual_seed(mixed(seed, salt))
        return body(*tensors)


def mixed(*numbers: int) -> int:
    return hash(numbers) % (1 << 62)


def random_state(device: torch.device) -> torch.Tensor:
    module: Any = torch.get_device_module(device)
    return torch.get_rng_state() if device.type == "cpu" else module.get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def restoring(device: torch.device) -> Iterator[None]:
    state = random_state(device)
    try:
        yield
    finally:
        set_random_state(device, state)
