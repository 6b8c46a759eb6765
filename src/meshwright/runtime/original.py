"""Notices when someone changes the model that a split model was copied from, expecting the copy to follow."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from meshwright.capture.fingerprint import is_installed
from meshwright.errors import ShardingError


class Original:
    """Holds no reference that keeps the original, or its whole weights, alive."""

    def __init__(self, original: torch.nn.Module, copy: torch.nn.Module, trains: bool) -> None:
        """Once the copy `trains`, its weights go their own way, and so may the original's."""
        self._trains = trains
        pairs = zip(original.named_modules(), copy.modules())
        self._parts = [
            (path, weakref.ref(part), twin, _outline(part, trains)) for (path, part), twin in pairs
        ]

    def is_changed(self) -> bool:
        return self._first_change() is not None

    def check(self) -> None:
        if name := self._first_change():
            raise ShardingError(
                f"`{name}` of the original model was changed after it was split, and the split model is a "
                "copy. Make the change on the module that parallelize returned, or split the original "
                "again."
            )

    def _first_change(self) -> str | None:
        for path, reference, twin, before in self._parts:
            part = reference()
            if part is not None and (now := _outline(part, self._trains)) != before:
                for name in now.keys() | before.keys():
                    # A setting that was changed on both is no surprise.
                    if now.get(name) != before.get(name) and now.get(name, ...) != vars(twin).get(name):
                        return f"{path}.{name}".lstrip(".")
        return None


def _outline(part: torch.nn.Module, trains: bool) -> dict[str, Any]:
    """Settings by value; submodules, parameters and the user's hooks by identity. Running it changes none."""
    outline: dict[str, Any] = {
        name: value
        for name, value in vars(part).items()
        if isinstance(value, int | float | str) and value == value and not name.startswith("_")
    }
    outline |= {name: id(child) for name, child in part._modules.items()}
    for name, parameter in part._parameters.items():
        if parameter is not None:
            outline[name] = (id(parameter), trains or parameter.is_inference() or parameter._version)
    hooks = (*part._forward_pre_hooks.values(), *part._forward_hooks.values())
    return outline | {
        "hooks": [id(each) for each in hooks if not is_installed(getattr(each, "__module__", ""))]
    }
