"""Tells the JSON files of Ascend's kernel builders apart, and reads each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from meshwright.errors import MeshwrightError
from meshwright.kernels.ascend import singleop
from meshwright.kernels.ascend.json_validation import Node
from meshwright.kernels.ascend.tbe_request import Call, Request, assemble, read_request, read_slot, soc_in
from meshwright.kernels.descriptor import Kernel

_SIGNS = {
    "request": {"op_info"},
    "fusion": {"fusion_op"},
    "job": {"job_type", "job_content"},
    "result": {"binFileName", "kernelName", "magic"},
    "op_compiler": {"op_type"},
}


@dataclass(frozen=True)
class Finding:
    kind: str
    description: str
    soc: str | None = None
    kernels: list[Kernel] = field(default_factory=list)
    call: Call | None = None


def recognise(document: Any, source: str) -> Finding:
    if isinstance(document, dict) and document.get("format") == "meshwright-plan":
        raise MeshwrightError(f"{source} is a plan. `meshwright kernels list` shows its kernels.")
    keys = document.keys() if isinstance(document, dict) else set()
    kind = next((kind for kind, signs in _SIGNS.items() if signs & keys), "request")
    kind = "atc" if isinstance(document, list) else kind
    if kind == "request":
        return _of_request(kind, "a TBE request", read_request(document, source))
    root = Node(document)
    readers = {"atc": _atc, "op_compiler": _op_compiler, "job": _job, "fusion": _fusion, "result": _result}
    finding = readers[kind](root)
    root.finish(f"{source} looks like {_NAMES[kind]}, but is not valid. Add or mend these:")
    return finding


_NAMES = {
    "atc": "an input of atc --singleop",
    "op_compiler": "an input of op_compiler",
    "job": "a TBE job",
    "fusion": "a TBE fusion request",
    "result": "a compiler's result",
}


def _of_request(kind: str, description: str, request: Request) -> Finding:
    return Finding(kind, description, request.soc, [request.kernel], request.call)


def _atc(root: Node) -> Finding:
    if not root.value:
        root.complain("lists no operator")
    return Finding("atc", _NAMES["atc"], kernels=[singleop.from_atc(entry) for entry in root.items()])


def _op_compiler(root: Node) -> Finding:
    return Finding("op_compiler", _NAMES["op_compiler"], kernels=[singleop.from_op_compiler(root)])


def _result(root: Node) -> Finding:
    name, binary = root["kernelName"].text(), root["binFileName"].text() + root["binFileSuffix"].text_or("")
    return Finding("result", f"{_NAMES['result']}: the kernel {name} in {binary}")


def _fusion(root: Node) -> Finding:
    operators = [node["type"].text() for node in _computing(root["fusion_op"]["op_list"].items())]
    return Finding("fusion", f"{_NAMES['fusion']} of {', '.join(operators)}", soc_in(root) or None)


def _job(root: Node) -> Finding:
    """A job that compiles one operator stands for a call, as a request does."""
    content = root["job_content"]
    description, soc = f"{_NAMES['job']} of type {root['job_type'].text()}", soc_in(content)
    nodes = _computing(content["op_list"].optional_items())
    if len(nodes) != 1:
        fused = ", ".join(node["type"].text() for node in nodes)
        detail = f"that fuses {fused}" if nodes else "that describes no kernel"
        return Finding("job", f"{description} {detail}", soc or None)
    (node,) = nodes
    is_dynamic = node["unknown_shape"].is_given and node["unknown_shape"].flag()
    inputs, outputs = (
        [
            read_slot(slot.items() if isinstance(slot.value, list) else [slot], is_dynamic)
            for slot in node[side].items(nullable=True)
        ]
        for side in ("input_desc", "output_desc")
    )
    attributes = [(f"attr{i}", each.value) for i, each in enumerate(node["attr_desc"].optional_items())]
    names = (node["module_name"].text(), node["func_name"].text(), node["op_name"].text())
    return _of_request(
        "job", description, assemble(node["type"].text(), inputs, outputs, attributes, names, soc)
    )


def _computing(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node["type"].value != "Data"]
