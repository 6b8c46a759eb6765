"""Where in the model's code an operator is called."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Mapping
from pathlib import Path

import torch

from meshwright import torch_compat

_NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_ENTRY = str(Path(__file__).with_name("trace.py"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(filename: str) -> bool:
    in_standard_library = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (in_standard_library or filename.startswith(_NOT_THE_USERS))


def location(module_paths: Mapping[int, str], start: types.FrameType | None = None) -> tuple[str, str]:
    """The path of the module whose `forward` is running, and the innermost line outside torch.

    A model of torch's own layers has no such line and gets the layer's. The line that called the model would
    differ from call to call, and an operator is known across graphs by its line.
    """
    module, line, in_layer = None, "", ""
    for frame, number in traceback.walk_stack(start or sys._getframe(1)):
        filename = frame.f_code.co_filename
        if filename == _ENTRY and (line or in_layer):
            break
        if not line and is_users(filename):
            line = f"{os.path.basename(filename)}:{number}"
        elif not in_layer and frame.f_code.co_name == "forward":
            in_layer = f"{os.path.basename(filename)}:{number}"
        if module is None and frame.f_code.co_name == torch_compat.MODULE_CALL:
            module = module_paths.get(id(frame.f_locals.get("self")))
        if line and module is not None:
            break
    return module or "", line or in_layer
