"""Compiles one form of subgraph with Inductor, through the cache.

Dynamo is not involved: the graph is known already. So a job that finds its kernels in the cache traces
nothing, and they can be built from shapes alone.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import torch

from meshwright import torch_compat
from meshwright.backends.inductor.partition import CanonicalSubgraph
from meshwright.capture.patching import replaced
from meshwright.capture.symbolic import Symbols
from meshwright.lowering.codegen import generate
from meshwright.sharding.op import Value, from_name
from meshwright.sharding.sizes import Expr, Symbol, evaluate
from meshwright.support import cache

T = TypeVar("T")

_MOST_KEPT = 32
_INDUCTOR = {
    "emulate_precision_casts": True,  # round 16-bit intermediates as the uncompiled operators do
    "size_asserts": True,
    "cpp.dynamic_threads": True,  # the job's ranks have other numbers of threads than the builder
    "cpp.threads": max(2, os.cpu_count() or 2),
}
_one_at_a_time = threading.Lock()


class Domain(msgspec.Struct, frozen=True):
    """The sizes for which compiled code is right."""

    given: tuple[Symbol | int, ...]
    """For each of the form's symbols, its name in `guards` or the value that it must have."""
    guards: tuple[Expr | bool, ...]

    def holds(self, values: Sequence[int]) -> bool:
        sizes = {}
        for given, value in zip(self.given, values, strict=True):
            if isinstance(given, Symbol):
                sizes[given.number] = value
            elif given != value:
                return False
        # The other guards may divide by a size.
        return all(size > 1 for size in sizes.values()) and all(evaluate(g, sizes) for g in self.guards)


class _Stored(msgspec.Struct, frozen=True):
    domain: Domain
    tag: str
    """Under which torch keeps what it has tuned."""
    artifact: bytes


@dataclass(frozen=True)
class Compiled:
    domain: Domain
    run: Callable[..., Sequence[torch.Tensor]]
    """From the form's symbols, then its contiguous inputs."""
    was_cached: bool


def obtain(
    form: CanonicalSubgraph, values: Sequence[int], needs_grad: Sequence[bool], device: torch.device
) -> Compiled:
    """Code for the form at these values of its symbols. `needs_grad` says which inputs need a gradient."""
    key = repr((form.digest(), tuple(needs_grad), _toolchain(device), _switches()))

    def attempt(entry: cache.Entry) -> Compiled:
        stored = msgspec.msgpack.decode(entry.read() or b"\x90", type=list[_Stored])
        for each in stored:
            if each.domain.holds(values):
                with contextlib.suppress(Exception):  # Inductor's own files are gone or damaged
                    return Compiled(each.domain, _load(each), was_cached=True)
        made = _compile(form, values, needs_grad, device)
        compiled = Compiled(made.domain, _load(made), was_cached=False)
        others = [each for each in stored if not each.domain.holds(values)]
        entry.write(msgspec.msgpack.encode([*others, made][-_MOST_KEPT:]))
        return compiled

    def work() -> Compiled:
        removed = set()
        with _one_at_a_time, _settings(device), cache.entry("kernels", key) as entry:
            while True:
                try:
                    return attempt(entry)
                except Exception as error:
                    if (binary := _unloadable_binary(error)) is None or binary in removed:
                        raise
                    removed.add(binary)
                    binary.unlink(missing_ok=True)

    return _in_new_thread(work)


def _unloadable_binary(error: BaseException | None) -> Path | None:
    """A build that was killed can leave half of one, which Inductor would never replace."""
    while error is not None and not isinstance(error, ImportError):
        error = getattr(error, "inner_exception", None) or error.__context__
    path = Path(error.path or "").resolve() if error else Path()
    return (
        path if path.suffix == ".so" and path.is_relative_to(cache.folder().resolve() / "inductor") else None
    )


def _compile(
    form: CanonicalSubgraph, values: Sequence[int], needs_grad: Sequence[bool], device: torch.device
) -> _Stored:
    from torch.fx.experimental.proxy_tensor import make_fx

    program = generate(form.graph, range(form.symbol_count), {}, (), device)
    is_cut_off = [isinstance(each, Value) and each.name in form.cut_off for each in form.graph.outputs]

    def function(*arguments: Any) -> tuple[torch.Tensor, ...]:
        outputs = program.run(arguments[form.symbol_count :], dict(enumerate(arguments[: form.symbol_count])))
        return tuple(
            each.detach() if cut and each.requires_grad else each
            for each, cut in zip(outputs, is_cut_off, strict=True)
        )

    symbols = Symbols(fixed=False)
    sizes = {number: symbols.of_argument(value, number) for number, value in enumerate(values)}
    given = tuple(map(symbols.as_given, sizes.values()))
    mode = torch_compat.FakeTensorMode(shape_env=symbols.env)
    # Code from one of torch's own caches would come with guards that were recorded elsewhere.
    tag = os.urandom(8).hex()
    with torch.set_grad_enabled(any(needs_grad)), _tagged(tag):
        with mode:
            tensors = [
                torch.empty(
                    [evaluate(size, sizes) for size in value.shape],
                    dtype=from_name(value.dtype),
                    device=device,
                    requires_grad=flag,
                )
                for value, flag in zip(form.graph.inputs, needs_grad, strict=True)
            ]
            arguments = [*sizes.values(), *tensors]
            # Left to make its own fakes, it would keep some guards in an environment of its own.
            module = make_fx(function, tracing_mode="real", pre_dispatch=True)(*arguments)
        artifact = torch_compat.compile_ahead(module, arguments, mode)
    return _Stored(Domain(given, symbols.guards()), tag, artifact)


def _load(stored: _Stored) -> Any:
    with _tagged(stored.tag):
        return torch_compat.load_compiled(stored.artifact)


def _tagged(tag: str) -> Any:
    return torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _settings(device: torch.device) -> Iterator[None]:
    """Inductor keeps its binaries in our cache meanwhile, apart for each kind of processor."""
    variable = "TORCHINDUCTOR_CACHE_DIR"
    before = os.environ.get(variable)
    folder = cache.folder() / "inductor" / hashlib.sha256(_processor().encode()).hexdigest()[:12]
    with contextlib.suppress(OSError):  # writing the entry warns of a cache that cannot be written
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ[variable] = str(folder)
    selected = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
    try:
        with torch_compat.inductor_options(_INDUCTOR), selected, _remembering_probes():
            yield
    finally:
        os.environ.pop(variable, None)
        os.environ.update({} if before is None else {variable: before})


@contextlib.contextmanager
def _remembering_probes() -> Iterator[None]:
    """In every process, Inductor would try each of the processor's vector extensions in a child."""
    isa_class = torch_compat.vector_isa_class()
    probe = isa_class.check_build
    compiler = shutil.which(os.environ.get("CXX", "g++"))

    def remembered(isa: Any, code: str) -> bool:
        tools = (compiler, compiler and os.stat(compiler).st_mtime, _toolchain(torch.device("cpu")))
        with cache.entry("hardware", repr((tools, isa.build_arch_flags(), code))) as entry:
            if (known := entry.read()) is None:
                entry.write(known := bytes([probe(isa, code)]))
        return any(known)

    with replaced(isa_class, "check_build", remembered):
        yield


def _in_new_thread(work: Callable[[], T]) -> T:
    """The caller's thread may have autograd, autocast or whole dispatch keys switched on or off."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name="meshwright-compile", daemon=True).start()
    return result.result()


def _switches() -> tuple[object, ...]:
    """The process's settings that decide what is traced."""
    attention = (
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
    )
    return (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), attention)


@functools.cache
def _toolchain(device: torch.device) -> str:
    digest = hashlib.sha256()
    package = Path(__file__).parents[2]
    for path in [Path(__file__), package / "torch_compat.py", *sorted(package.glob("lowering/*.py"))]:
        digest.update(path.read_bytes())
    # Inductor writes the device's index into its code.
    gpu = (torch.cuda.get_device_name(device), torch.version.cuda) if device.type == "cuda" else None
    versions = (sys.version_info[:2], torch.__version__, torch.version.git_version)
    return repr((digest.hexdigest(), versions, str(device), gpu, _processor()))


@functools.cache
def _processor() -> str:
    """Kernels use every instruction that the builder's processor has."""
    if hasattr(torch.cpu, "get_capabilities"):
        features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    elif (listing := Path("/proc/cpuinfo")).exists():  # torch 2.10
        lines = listing.read_text().splitlines()
        features = sorted({line for line in lines if line.startswith(("flags", "Features"))})
    else:
        features = [platform.node()]
    return repr((platform.machine(), torch.backends.cpu.get_cpu_capability(), features))
