"""Builds one kernel into ./kernel_meta. It runs as a script, and reads the call from stdin as JSON.

It imports nothing of Meshwright's, so it starts at once, and CANN's modules have the process to themselves.
"""

import contextlib
import importlib
import inspect
import json
import signal
import sys
from typing import Any


def _optional(name: str) -> Any:
    """A module that only some releases of CANN have."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        return None


def _select_chip(soc: str) -> None:
    if platform := _optional("tbe.common.platform"):
        platform.set_current_compile_soc_info(soc)
    elif configuration := _optional("te.platform.cce_conf"):
        configuration.te_set_version(soc)


def _enter_context(stack: contextlib.ExitStack, order: dict[str, Any]) -> None:
    """Modules for dynamic shapes compile fixed ones only inside such a context."""
    if contexts := _optional("tbe.common.context.op_context"):
        stack.enter_context(contexts.OpContext("static" if ".dynamic." in order["module"] else "prestatic"))
        info = importlib.import_module("tbe.common.context.op_info").OpInfo(
            order["function"], order["operator"]
        )
        info.inputs, info.outputs = order["inputs"], order["outputs"]
        contexts.get_context().add_op_info(info)


def _attributes(function: Any, order: dict[str, Any]) -> list[Any]:
    """No more than the function takes, or one would arrive as the kernel's name."""
    names, values = list(inspect.signature(function).parameters.values()), list(order["attributes"])
    if any(each.kind is each.VAR_POSITIONAL for each in names):
        return values
    positional = [each.name for each in names if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    before_name = positional.index("kernel_name") if "kernel_name" in positional else len(positional)
    room = before_name - len(order["inputs"]) - len(order["outputs"])
    if room < order["needed_attributes"]:
        raise TypeError(f"{order['function']} takes fewer arguments than the op-info file lists")
    return values[:room]


def main() -> None:
    order = json.load(sys.stdin)
    signal.alarm(order["seconds"])  # ends this process even if its parent is gone
    sys.path.insert(0, order["root"])
    for side in ("inputs", "outputs"):
        order[side] = [tuple(each) if isinstance(each, list) else each for each in order[side]]
    _select_chip(order["soc"])
    function = getattr(importlib.import_module(order["module"]), order["function"])
    attributes = _attributes(function, order)
    with contextlib.ExitStack() as stack:
        _enter_context(stack, order)
        function(*order["inputs"], *order["outputs"], *attributes, kernel_name=order["kernel_name"])


if __name__ == "__main__":
    main()
