"""The TBE request: MindSpore's JSON for one kernel, and the call of a Python function that it stands for."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from meshwright.kernels.ascend.json_validation import Node
from meshwright.kernels.descriptor import PARAM_TYPES, Kernel, Slot, Tensor, is_tuple

_NOT_AN_ARGUMENT = "isRef"


@dataclass(frozen=True)
class Call:
    """`module.function(*inputs, *outputs, *attributes, kernel_name=kernel_name)`."""

    module: str
    function: str
    inputs: tuple[Any, ...]
    """For each parameter a dict, None, or a tuple of those."""
    outputs: tuple[Any, ...]
    attributes: tuple[Any, ...]
    kernel_name: str

    def lines(self) -> list[str]:
        arguments = [*map(repr, (*self.inputs, *self.outputs, *self.attributes))]
        arguments.append(f"kernel_name={self.kernel_name!r}")
        return [f"{self.module}.{self.function}(", *(f"    {each}," for each in arguments), ")"]


@dataclass(frozen=True)
class Request:
    kernel: Kernel
    call: Call
    soc: str | None


def read_request(document: Any, source: str = "The request") -> Request:
    """`document` is left as it is, and shares nothing with the result."""
    root = Node(copy.deepcopy(document))
    info = root["op_info"]
    function, kernel_name = info["name"].text(), info["kernel_name"].text()
    is_dynamic = info["is_dynamic_shape"].is_given and info["is_dynamic_shape"].flag()
    inputs, outputs = (
        [read_slot(_filled(slot), is_dynamic) for slot in info[side].items(nullable=True)]
        for side in ("inputs", "outputs")
    )
    valid = (each for each in info["attrs"].items(nullable=True) if _is_valid(each))
    attributes = [(each["name"].text(), each["value"].anything()) for each in valid]
    attributes = [each for each in attributes if each[0] != _NOT_AN_ARGUMENT]
    operator = info["Type"].text_or(function)
    module = f"impl.dynamic.{function}" if is_dynamic else f"impl.{function}"
    # Newer libraries keep the module in a package below or beside `impl`.
    named = info["module_name"].value
    if isinstance(named, str) and named.endswith(f".{function}") and named != f"impl.{function}":
        module = named
    own = root["impl_path"]
    if own.is_given and own.has_kind(str) and own.value.endswith(".py"):
        module = PurePath(own.value).stem
    soc = soc_in(root) or info["socVersion"].text_or("")
    root.finish(f"{source} is not a valid TBE request. Add or mend these:")
    return assemble(operator, inputs, outputs, attributes, (module, function, kernel_name), soc)


def assemble(
    operator: str,
    inputs: Sequence[tuple[Slot, Any]],
    outputs: Sequence[tuple[Slot, Any]],
    attributes: Sequence[tuple[str, Any]],
    names: tuple[str, str, str],
    soc: str,
) -> Request:
    """From what `read_slot` gave, and the names of the module, the function and the kernel."""
    slots = [tuple(slot for slot, _ in side) for side in (inputs, outputs)]
    given = [tuple(argument for _, argument in side) for side in (inputs, outputs)]
    call = Call(*names[:2], given[0], given[1], tuple(value for _, value in attributes), names[2])
    return Request(Kernel(operator, slots[0], slots[1], tuple(attributes)), call, soc or None)


def soc_in(holder: Node) -> str:
    return holder["SocInfo"]["socVersion"].text_or("") if holder["SocInfo"].is_given else ""


def read_slot(nodes: Sequence[Node], is_dynamic: bool) -> tuple[Slot, Any]:
    """The tensors of one parameter, and the argument that the function gets for them."""
    slot = tuple(_read_tensor(node) if _is_valid(node) else None for node in nodes)
    arguments = [
        tensor and _argument(node.value, is_dynamic) for tensor, node in zip(slot, nodes, strict=True)
    ]
    return slot, tuple(arguments) if is_tuple(slot) else arguments[0]


def _is_valid(node: Node) -> bool:
    """Where the flag is at fault, an entry that holds more than an absent one is still checked."""
    if node["valid"].has_kind(bool):
        return bool(node["valid"].value)
    return isinstance(node.value, dict) and not node.value.keys() <= {"name", "valid"}


def _filled(slot: Node) -> list[Node]:
    if slot.value == []:  # passing nothing would move the later arguments left
        slot.complain('is empty: an absent tensor is written as {"name": ..., "valid": false}')
    return slot.items()


def _read_tensor(node: Node) -> Tensor:
    name, shape = node["name"].text(), node["shape"].shape()
    return Tensor(
        name=name,
        shape=shape,
        ori_shape=node["ori_shape"].shape(),
        format=node["format"].text(),
        ori_format=node["ori_format"].text(),
        dtype=node["dtype"].text(),
        param_type=node["param_type"].text(PARAM_TYPES),
        const_value=node["const_value"].numbers() if node["const_value"].is_given else None,
        range=node["range"].ranges() if min(shape, default=0) < 0 and node["range"].is_given else None,
    )


def _argument(fields: dict[str, Any], is_dynamic: bool) -> dict[str, Any]:
    argument = {key: value for key, value in fields.items() if key not in ("valid", "name")}
    if is_dynamic and isinstance(bounds := argument.get("range"), list):
        argument["range"] = [
            [None if isinstance(bound, int) and bound < 0 else bound for bound in pair]
            if isinstance(pair, list)
            else pair
            for pair in bounds
        ]
    return argument


def write_request(
    kernel: Kernel, soc: str, function: str, module: str | None = None, library: str = ""
) -> dict[str, Any]:
    """Reading the result gives an equal kernel."""
    is_dynamic = any(size < 0 for tensor in kernel.tensors() for size in tensor.shape)
    values = [value for _, value in kernel.attributes]
    info = {
        "Type": kernel.operator,
        "name": function,
        "kernel_name": kernel.name,
        "full_name": kernel.name,
        "module_name": module or f"impl.{'dynamic.' * is_dynamic}{function}",
        "py_module_path": library,
        "inputs": [[_write_tensor(t, f"x{i}") for t in slot] for i, slot in enumerate(kernel.inputs)],
        "outputs": [[_write_tensor(t, f"y{i}") for t in slot] for i, slot in enumerate(kernel.outputs)],
        "attrs": [{"name": name, "valid": True, "value": value} for name, value in kernel.attributes] or None,
        **({"attr_desc": values} if values else {}),
        "gen_model": "single",
        "graph_id": 0,
        "is_dynamic_shape": is_dynamic,
        "socVersion": soc,
    }
    chip: dict[str, Any] = {"socVersion": soc, "autoTilingMode": "NO_TUNE", "op_impl_mode_list": []}
    chip |= {"l1Fusion": "false", "l2Fusion": "false", "l2Mode": "2"}
    chip |= dict.fromkeys(("coreNum", "coreType", "op_debug_level", "op_impl_mode"), "")
    return {"platform": "TBE", "impl_path": "", "SocInfo": chip, "op_info": info}


def _write_tensor(tensor: Tensor | None, default_name: str) -> dict[str, Any]:
    if tensor is None:
        return {"name": default_name, "valid": False}
    fields = {
        "name": tensor.name or default_name,
        "valid": True,
        "shape": list(tensor.shape),
        "ori_shape": list(tensor.ori_shape),
        "format": tensor.format,
        "ori_format": tensor.ori_format,
        "dtype": tensor.dtype,
        "param_type": tensor.param_type,
        "range": [list(pair) for pair in tensor.range or [(size, size) for size in tensor.shape]],
        "addr_type": 0,
    }
    return fields if tensor.const_value is None else fields | {"const_value": list(tensor.const_value)}
