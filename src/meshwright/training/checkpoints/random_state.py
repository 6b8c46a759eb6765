"""A rank's random generators: torch's, Python's and NumPy's."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from meshwright.lowering.randomness import random_state, set_random_state


def current(device: torch.device) -> dict[str, Any]:
    states = {each.type: random_state(each) for each in (torch.device("cpu"), device)}
    return {"python": random.getstate(), "numpy": np.random.get_state(), **states}


def restore(device: torch.device, states: dict[str, Any]) -> None:
    """A device of another kind than the saved one keeps its own state."""
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    for each in (torch.device("cpu"), device):
        if each.type in states:
            set_random_state(each, states[each.type])
