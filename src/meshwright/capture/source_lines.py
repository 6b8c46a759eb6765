"""What a line of a model's code names, and whether the code around it would catch an error."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import types
from collections import defaultdict
from dataclasses import dataclass, field

_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_VALUE_ERRORS = "BaseException Exception RuntimeError LinAlgError _LinAlgError IndexError LookupError"


@dataclass
class Line:
    names: set[str] = field(default_factory=set)
    """Its variables, attributes and strings."""
    globals: list[tuple[str, ...]] = field(default_factory=list)
    """Each as `np.random.rand` gives ("np", "random", "rand")."""
    locals: list[tuple[str, ...]] = field(default_factory=list)
    imports: list[tuple[str, ...]] = field(default_factory=list)
    """A module's name, and what is taken from it."""
    classes_of: list[int] = field(default_factory=list)
    """Which of `locals` it passes to `type`."""
    stores: set[str] = field(default_factory=set)
    """The attributes that it assigns."""


@functools.lru_cache(maxsize=8192)
def lines_of(code: types.CodeType, first_line: int) -> dict[int, Line]:
    """`first_line` is the code's own: equal code may stand in two places."""
    lines: dict[int, Line] = defaultdict(Line)
    chains: list[tuple[str, ...]] = []
    module = ""
    for each in dis.get_instructions(code):
        line, value = lines[(each.positions and each.positions.lineno) or first_line], each.argval
        names = [name for name in (value if isinstance(value, tuple) else [value]) if isinstance(name, str)]
        line.names.update(names)
        if each.opname in _ATTRIBUTES and chains:
            chains[-1] += (value,)
        elif each.opname in _GLOBALS or (each.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and names):
            line.classes_of += [len(line.locals)] * (
                chains[-1:] == [("type",)] and each.opname not in _GLOBALS
            )
            chains = line.globals if each.opname in _GLOBALS else line.locals
            chains += [(name,) for name in names]
        elif each.opname != "EXTENDED_ARG":
            chains = []
        if each.opname == "MATCH_CLASS":
            line.names.add("isinstance")
        elif each.opname == "IMPORT_NAME":
            module = value
        elif each.opname == "IMPORT_FROM":
            line.imports.append((module, value))
        elif each.opname == "STORE_ATTR":
            line.stores.add(value)
    return dict(lines)


def asks_alignment(frame: types.FrameType) -> bool:
    """Whether the method that the frame is looking up is used as in `tensor.data_ptr() % 16`."""
    rest = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    match [(each.opname, each.argrepr or str(each.arg)) for each in rest if each.opname != "PRECALL"]:
        case [("CALL", _), ("LOAD_CONST" | "LOAD_SMALL_INT", size), ("BINARY_OP", "%"), *_]:
            return size in ("2", "4", "8", "16", "32", "64")
    return False


def catches_errors(frame: types.FrameType) -> bool:
    """Whether the frame is inside a `try` or a `suppress` that would go on after an operator has failed."""
    if not frame.f_code.co_exceptiontable:
        return False
    spans = _guarded_spans("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    return spans is None or any(frame.f_lineno in span for span in spans)


@functools.lru_cache(maxsize=256)
def _guarded_spans(source: str) -> list[range] | None:
    """None without a source to tell by."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return None
    guarded: list[ast.Try | ast.With] = [
        node for node in nodes if isinstance(node, ast.Try) and any(map(_goes_on, node.handlers))
    ]
    for node in nodes:
        if isinstance(node, ast.With):
            items = [each.context_expr for each in node.items]
            guarded += [node] * any("suppress" in ast.unparse(each) and _is_broad(each) for each in items)
    return [range(n.body[0].lineno, (n.body[-1].end_lineno or 0) + 1) for n in guarded] if source else None


def _goes_on(handler: ast.ExceptHandler) -> bool:
    only_raises = isinstance(handler.body[-1], ast.Raise) and not any(
        isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler)
    )
    return (handler.type is None or _is_broad(handler.type)) and not only_raises


def _is_broad(caught: ast.expr) -> bool:
    names = {getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(caught)}
    return not names.isdisjoint(_VALUE_ERRORS.split())
