"""Kernels as `atc --singleop` and `op_compiler` take them."""

from __future__ import annotations

from typing import Any

from meshwright.kernels.ascend.json_validation import Node
from meshwright.kernels.descriptor import PARAM_TYPES, Kernel, Slot, Tensor, is_tuple

_ABSENT = {"format": "RESERVED", "shape": [], "type": "UNDEFINED"}
_SCALARS = {bool: "bool", int: "int", float: "float", str: "string"}


def to_atc(kernel: Kernel) -> dict[str, Any]:
    """One entry of the list in the file."""

    def tensor(each: Tensor | None) -> dict[str, Any]:
        if each is None:
            return dict(_ABSENT)
        fields: dict[str, Any] = {"format": each.format, "shape": list(each.shape), "type": _cann(each.dtype)}
        fields |= {"origin_format": each.ori_format, "origin_shape": list(each.ori_shape)}
        if each.param_type == "dynamic":
            fields["dynamic_input"] = each.name or "x"
        if each.const_value is not None:
            fields |= {"is_const": True, "const_value": list(each.const_value)}
        return fields

    return {
        "op": kernel.operator,
        "name": kernel.name,
        "input_desc": [tensor(each) for slot in kernel.inputs for each in slot],
        "output_desc": [tensor(each) for slot in kernel.outputs for each in slot],
        "attr": [{"name": name, "type": _type_of(value), "value": value} for name, value in _set(kernel)],
    }


def to_op_compiler(kernel: Kernel) -> dict[str, Any]:
    def tensor(each: Tensor | None, index: int) -> dict[str, Any] | None:
        if each is None:
            return None
        fields: dict[str, Any] = {"name": each.name, "index": index, "param_type": each.param_type}
        fields |= {"dtype": _cann(each.dtype), "shape": list(each.shape), "format": each.format}
        for prefix in ("origin", "ori"):  # CANN's writer and its reader differ
            fields |= {f"{prefix}_shape": list(each.ori_shape), f"{prefix}_format": each.ori_format}
        fields["value_depend"] = each.const_value is not None
        return fields if each.const_value is None else fields | {"const_data": list(each.const_value)}

    def side(slots: tuple[Slot, ...]) -> list[Any]:
        written = [[tensor(each, index) for each in slot] for index, slot in enumerate(slots)]
        return [
            tensors if is_tuple(slot) else tensors[0] for slot, tensors in zip(slots, written, strict=True)
        ]

    attributes = [
        {"name": name, "index": index, "dtype": _type_of(value), "value": value}
        for index, (name, value) in enumerate(kernel.attributes)
        if value is not None
    ]
    sides = {"inputs": side(kernel.inputs), "outputs": side(kernel.outputs)}
    return {"op_type": kernel.operator, "bin_filename": kernel.name, **sides, "attrs": attributes}


def from_atc(entry: Node) -> Kernel:
    def side(tensors: Node) -> tuple[Slot, ...]:
        slots: list[Slot] = []
        previous = ""
        for node in tensors.items(nullable=True):
            group = node["dynamic_input"].text_or("")
            is_absent = node["type"].value == "UNDEFINED"
            tensor = None if is_absent else _read_tensor(node, "type", "const_value", bool(group))
            slots.append((*(slots.pop() if group and group == previous else ()), tensor))
            previous = group
        return tuple(slots)

    operator = entry["op"].text()
    return Kernel(operator, side(entry["input_desc"]), side(entry["output_desc"]), _attributes(entry["attr"]))


def from_op_compiler(root: Node) -> Kernel:
    def slot(node: Node) -> Slot:
        is_list = isinstance(node.value, list)
        return tuple(
            _read_tensor(each, "dtype", "const_data", is_list) if each.is_given else None
            for each in (node.items() if is_list else [node])
        )

    operator = root["op_type"].text()
    inputs, outputs = (tuple(map(slot, root[side].items(nullable=True))) for side in ("inputs", "outputs"))
    return Kernel(operator, inputs, outputs, _attributes(root["attrs"]))


def _read_tensor(node: Node, dtype_key: str, constant_key: str, is_dynamic: bool) -> Tensor:
    shape, layout, dtype = node["shape"].shape(), node["format"].text(), node[dtype_key].text()
    original = "ori" if node["ori_shape"].is_given or node["ori_format"].is_given else "origin"
    usual = "dynamic" if is_dynamic else "required"
    return Tensor(
        name=node["name"].value if isinstance(node["name"].value, str) else "",
        shape=shape,
        ori_shape=node[f"{original}_shape"].shape() if node[f"{original}_shape"].is_given else shape,
        format=layout,
        ori_format=node[f"{original}_format"].text_or(layout),
        dtype="float32" if dtype == "float" else dtype,
        param_type=node["param_type"].text(PARAM_TYPES) if node["param_type"].is_given else usual,
        const_value=node[constant_key].numbers() if node[constant_key].is_given else None,
        range=node["shape_range"].ranges() if node["shape_range"].is_given else None,
    )


def _attributes(node: Node) -> tuple[tuple[str, Any], ...]:
    return tuple((each["name"].text(), each["value"].anything()) for each in node.optional_items())


def _set(kernel: Kernel) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in kernel.attributes if value is not None]


def _cann(dtype: str) -> str:
    return "float" if dtype == "float32" else dtype


def _type_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"list_{_type_of(value[0]) if value else 'int'}"
    return _SCALARS[type(value)]
