"""Finds CANN's operator library, and fits a kernel to the function that its op-info file describes."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright.devices.ascend.formats import soc_family
from meshwright.errors import DeviceError
from meshwright.kernels.descriptor import Kernel, Slot

SYSTEM = Path("/usr/local")
_CURRENT, _LEGACY = "built-in/op_impl/ai_core/tbe", "op_impl/built-in/ai_core/tbe"
_MODULES = {"MatMulV2": "mat_mul", "BatchMatMul": "batch_matmul", "BatchMatMulV2": "batch_matmul_v2"}
_MODULES |= {"Conv2D": "conv2d"}
_RENAMED = {"offsets": "begin"}
_IMPLIED = {"N"}
"""Attributes that repeat what the tensors say. Functions and older op-info files may leave them out."""


class Unsupported(Exception):
    """The installed library has no such kernel. The message says why."""


@dataclass(frozen=True)
class Binding:
    kernel: Kernel
    """With the library's operator, parameters and order of attributes."""
    root: Path
    module: str
    function: str
    file: Path
    needed_attributes: int
    """Those after them have their default values, so a function that takes fewer is called without."""


def find_library(soc: str, warn: Callable[[str], None]) -> Library:
    places = list(dict.fromkeys(_places()))
    roots = [place for place in places if _packages(place)]
    if not roots:
        raise DeviceError(
            "\n  ".join(
                ["CANN's operator library was not found. There is no impl/ folder in:", *map(str, places)]
            )
            + "\nRun CANN's set_env.sh, or set TBE_IMPL_PATH to the folder that holds impl/. "
            "--inputs-only writes the compilers' inputs without it."
        )
    if os.environ.get("TBE_IMPL_PATH", "").strip() and places[0] not in roots:
        warn(f"TBE_IMPL_PATH names {places[0]}, which has no impl/ folder. Using {roots[0]}.")
    family = soc_family(soc)
    pattern = f"config/{family}/aic-{family}-ops-info*.json"
    operators: dict[str, list[tuple[Path, Any]]] = {}
    for root in roots:
        for path in sorted(root.glob(pattern), key=lambda path: ("legacy" in path.name, path.name)):
            for operator, info in _read_op_info(path).items():
                operators.setdefault(operator, []).append((root, info))
    if not operators:
        raise DeviceError(
            f"The operator library does not describe {soc}: there is no {pattern} in "
            f"{', '.join(map(str, roots))}. Install CANN for that chip, or name another with --target."
        )
    return Library(roots, operators)


def module_name(operator: str) -> str:
    """Of the module and the function for an operator, unless the op-info file names others."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", operator).lower()
    return _MODULES.get(operator, words)


def _places() -> Iterator[Path]:
    """Each may hold the package of operators. The first that has an operator wins."""

    def named(variable: str) -> list[Path]:
        entries = os.environ.get(variable, "").split(os.pathsep)
        return [Path(os.path.abspath(os.path.expanduser(entry))) for entry in entries if entry.strip()]

    yield from (path.parent if path.name == "impl" else path for path in named("TBE_IMPL_PATH"))
    installs = [*named("ASCEND_OPP_PATH"), *(home / "opp" for home in named("ASCEND_HOME_PATH"))]
    for prefix in (SYSTEM / "Ascend", Path.home() / "Ascend"):
        installs += [prefix / "cann/opp", prefix / "ascend-toolkit/latest/opp"]
    installs += [SYSTEM / "Ascend/opp", SYSTEM / "HiAI/runtime/ops"]
    # Operators of different installs do not mix, so only the first that exists counts.
    found = [opp for opp in installs if _packages(opp / _CURRENT) or _packages(opp / _LEGACY)][:1]
    vendors = [vendor for opp in found for vendor in _vendors(opp)]
    yield from (custom / "op_impl/ai_core/tbe" for custom in (*named("ASCEND_CUSTOM_OPP_PATH"), *vendors))
    yield from (opp / _CURRENT for opp in found or installs[:-2])
    yield from (opp / _LEGACY for opp in found or [*named("ASCEND_OPP_PATH"), *installs[-2:]])


def _vendors(opp: Path) -> list[Path]:
    try:
        text = (opp / "vendors/config.ini").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    listed = re.search(r"^\s*load_priority\s*=(.*)$", text, re.MULTILINE)
    return [
        opp / "vendors" / name.strip() for name in (listed[1].split(",") if listed else ()) if name.strip()
    ]


def _packages(root: Path) -> list[Path]:
    """A vendor's package is named after the vendor."""
    try:
        return [path for path in (root / "impl", *sorted(root.glob("*_impl"))) if path.is_dir()]
    except OSError:
        return []


def _read_op_info(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise DeviceError(f"The op-info file {path} cannot be read ({error}). Install CANN again.") from None


@dataclass(frozen=True)
class Library:
    roots: list[Path]
    operators: dict[str, list[tuple[Path, Any]]]
    """For each operator, the roots that describe it, and their descriptions."""

    def bind(self, kernel: Kernel) -> Binding:
        """Older libraries lack the V2 of some operators, or take their constant inputs as attributes."""
        name, older = (
            kernel.operator,
            kernel.operator.removesuffix("V2") if "MatMul" in kernel.operator else "",
        )
        spellings = [(name, False), (f"{name}D", True), (older, False)]
        reasons = []
        for operator, as_attributes in spellings:
            for root, info in self.operators.get(operator, ()):
                try:
                    return _bind(_respelled(kernel, operator, as_attributes), root, info)
                except Unsupported as reason:
                    reasons.append(str(reason))
                except (AttributeError, KeyError, TypeError, ValueError) as error:
                    reasons.append(f"the op-info entry of {operator} is not understood ({error!r})")
        raise Unsupported(reasons[0] if reasons else f"the op-info file has no {name}")


def _respelled(kernel: Kernel, operator: str, as_attributes: bool) -> Kernel:
    inputs, attributes = [], []
    for slot in kernel.inputs:
        if as_attributes and slot[0] is not None and (values := slot[0].const_value) is not None:
            attributes.append((slot[0].name, values[0] if slot[0].name == "axis" else list(values)))
        else:
            inputs.append(slot)
    return Kernel(operator, tuple(inputs), kernel.outputs, (*attributes, *kernel.attributes))


def _bind(kernel: Kernel, root: Path, info: dict[str, Any]) -> Binding:
    inputs = _fit(kernel.operator, kernel.inputs, info, "input")
    outputs = _fit(kernel.operator, kernel.outputs, info, "output")
    names = [name.strip() for name in info.get("attr", {}).get("list", "").split(",") if name.strip()]
    given = {
        (name if name in names else _RENAMED.get(name, name)): value for name, value in kernel.attributes
    }
    if unknown := [name for name in given if name not in names and name not in _IMPLIED]:
        raise Unsupported(f"the installed {kernel.operator} has no attribute {unknown[0]}")
    defaults = {name: _default(info.get(f"attr_{name}", {})) for name in names}
    for name in names:
        is_required = info.get(f"attr_{name}", {}).get("paramType") == "required"
        if is_required and name not in given and defaults[name] is None:
            raise Unsupported(
                f"the installed {kernel.operator} needs an attribute {name}, which is not known"
            )
    values = defaults | {name: value for name, value in given.items() if name in names}
    needed = [
        i + 1 for i, name in enumerate(names) if name not in _IMPLIED and values[name] != defaults[name]
    ]
    usual = module_name(kernel.operator)
    stem, function = (info.get(key, {}).get("value") or usual for key in ("opFile", "opInterface"))
    is_dynamic = info.get("dynamicCompileStatic", {}).get("flag") == "true"
    file = _module_file(root, stem, is_dynamic)
    module = ".".join(file.relative_to(root).with_suffix("").parts)
    bound = Kernel(kernel.operator, inputs, outputs, tuple(values.items()))
    return Binding(bound, root, module, function, file, max(needed, default=0))


def _fit(operator: str, slots: Sequence[Slot], info: dict[str, Any], side: str) -> tuple[Slot, ...]:
    """A slot for each of the function's parameters."""
    count = next(index for index in itertools.count() if f"{side}{index}" not in info)
    if any(slot != (None,) for slot in slots[count:]):
        raise Unsupported(f"the installed {operator} has only {count} {side}s")
    fitted = []
    for index in range(count):
        parameter, slot = info[f"{side}{index}"], slots[index] if index < len(slots) else (None,)
        name, param_type = parameter.get("name", f"{side}{index}"), parameter.get("paramType", "required")
        if slot == (None,) and param_type != "optional":
            raise Unsupported(f"the installed {operator} needs the {side} {name}, which is not known")
        listed = {
            "float32" if each == "float" else each for each in re.findall(r"\w+", parameter.get("dtype", ""))
        }
        tensors = []
        for tensor in slot:
            if tensor and listed and tensor.dtype not in listed:
                if tensor.const_value is None or "int32" not in listed:
                    raise Unsupported(f"the installed {operator} takes no {tensor.dtype} as {name}")
                tensor = tensor.replace(dtype="int32")
            tensors.append(tensor and tensor.replace(name=name, param_type=param_type))
        fitted.append(tuple(tensors))
    return tuple(fitted)


def _default(attribute: dict[str, Any]) -> Any:
    """The file has every value as text."""
    text, kind = attribute.get("defaultValue"), attribute.get("type", "str").lower().replace("_", "")
    if not isinstance(text, str) or kind in ("str", "string"):
        return text
    if kind.startswith("listlist"):
        return json.loads(text or "[]")
    items = [item.strip(" '\"") for item in text.strip("[]() ").split(",") if item.strip()]
    read: Any = {"int": int, "float": float, "bool": lambda item: item.lower() == "true"}
    values = [read.get(kind.removeprefix("list"), str)(item) for item in items]
    return values if kind.startswith("list") else next(iter(values), None)


def _folders(root: Path) -> list[Path]:
    """From CANN 8.5 on, modules are in groups such as ops_nn and ops_legacy."""
    packages = _packages(root)
    groups = (group for package in packages for group in package.glob("ops_*") if group.is_dir())
    return [*packages, *sorted(groups, key=lambda group: (group.name == "ops_legacy", group.name))]


def _module_file(root: Path, stem: str, is_dynamic: bool) -> Path:
    if not stem.isidentifier():
        raise ValueError(f"{stem!r} is not a module's name")
    for kind in ("dynamic", "") if is_dynamic else ("", "dynamic"):
        for folder in _folders(root):
            if (file := folder / kind / f"{stem}.py").is_file():
                return file
    raise Unsupported(f"there is no module {stem} in {root}")
