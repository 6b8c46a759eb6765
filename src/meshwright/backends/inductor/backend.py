"""The backend of `compile=True`."""

from dataclasses import replace

from meshwright.backends.base import Backend
from meshwright.backends.inductor.program import compile_program


def compiling(backend: Backend) -> Backend:
    """Inductor fuses for itself, and code that was built ahead is that of the plan's own operators."""
    passes = tuple(each for each in backend.passes if each.serves_inductor)
    return replace(backend, passes=passes, generate=compile_program, decodes_on_pages=None)
