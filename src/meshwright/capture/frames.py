"""Where in the model's code an operator is called."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import Path

import torch

_NOT_THE_USERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_users(filename: str) -> bool:
    in_standard_library = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return not (in_standard_library or filename.startswith(_NOT_THE_USERS))


def location(module_paths: Mapping[int, str]) -> tuple[str, str]:
    """The path of the module whose `forward` is running, and the innermost line outside torch."""
    module, line = None, ""
    for frame, number in traceback.walk_stack(sys._getframe(1)):
        if not line and is_users(frame.f_code.co_filename):
            line = f"{os.path.basename(frame.f_code.co_filename)}:{number}"
        if module is None and frame.f_code.co_name == "_call_impl":
            module = module_paths.get(id(frame.f_locals.get("self")))
        if line and module is not None:
            break
    return module or "", line
