"""Fills the cache with the compiled subgraphs of some ranks' programs, from shapes alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from meshwright.backends.inductor import compiler
from meshwright.backends.inductor.dataflow import may_need_grad
from meshwright.backends.inductor.partition import CanonicalSubgraph, canonical_of, subgraphs
from meshwright.backends.inductor.program import reason_of
from meshwright.errors import DeviceError
from meshwright.kernels.build_result import Outcome
from meshwright.kernels.programs import RankProgram
from meshwright.sharding.sizes import evaluate

USUAL_SIZE = 32
"""Stands in for a size that depends on a tensor's values. The code serves the others too."""


@dataclass(frozen=True)
class _Work:
    form: CanonicalSubgraph
    values: tuple[int, ...]
    needs_grad: tuple[bool, ...]
    device: torch.device
    where: str


def devices_for(kind: str) -> list[torch.device]:
    """Ranks take these in turn."""
    if kind == "cpu":
        return [torch.device("cpu")]
    if not torch.cuda.is_available():
        raise DeviceError(
            "Inductor builds CUDA kernels on a GPU of the kind that will run them, and torch sees none here. "
            "Build on such a machine, or pass --target cpu."
        )
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def prebuild(
    programs: Iterable[RankProgram], devices: list[torch.device], report: Callable[[Outcome], None]
) -> list[Outcome]:
    outcomes = []
    served: dict[object, list[compiler.Domain | None]] = defaultdict(list)
    for program in programs:
        for work in _work_of(program, devices[program.rank % len(devices)]):
            digest = work.form.digest()
            domains = served[digest, work.needs_grad, work.device]
            if any(domain is None or domain.holds(work.values) for domain in domains):
                continue
            name, what = f"subgraph_{digest[:12]}", f"{len(work.form.graph.ops)} operators{work.where}"
            try:
                compiled = compiler.obtain(work.form, work.values, work.needs_grad, work.device)
            except Exception as error:
                domains.append(None)
                outcomes.append(Outcome(name, "failed", f"{what}: {reason_of(error)}"))
            else:
                domains.append(compiled.domain)
                outcomes.append(Outcome(name, "cached" if compiled.was_cached else "built", what))
            report(outcomes[-1])
    return outcomes


def _work_of(program: RankProgram, device: torch.device) -> Iterator[_Work]:
    sizes = defaultdict(lambda: USUAL_SIZE, program.sizes)
    learning = may_need_grad(program.graph, program.grad_inputs)
    for subgraph in subgraphs(program.graph, learning):
        ops = subgraph.graph.ops
        if subgraph.is_compiled and all(evaluate(need, sizes) for op in ops for need in op.needs):
            form, atoms = canonical_of(subgraph)
            needs_grad = tuple(
                v.name in learning and v.name not in subgraph.cut_off for v in subgraph.graph.inputs
            )
            where = next((f" from {op.module}" for op in ops if op.module), "")
            yield _Work(form, tuple(evaluate(atom, sizes) for atom in atoms), needs_grad, device, where)
