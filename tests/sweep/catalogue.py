"""The architectures of each library, and the trial of one by its name."""

import importlib
import time
from importlib.metadata import version

import torch

from tests.sweep.rows import Row
from tests.sweep.subject import NotBuilt
from tests.sweep.trial import trial


def keys_of(library):
    return [f"{library}/{name}" for name in _module(library).names()]


def row_of(key, started=lambda: None):
    """`started` is called once the unsplit model has run, so that any later fault is Meshwright's."""
    library, name = key.split("/")
    start = time.process_time()
    torch.manual_seed(0)
    try:
        subject = _module(library).subject(name)
    except NotBuilt as error:
        fields = {"verdict": "not built", "detail": str(error)}
    else:
        started()
        fields = {"model": type(subject.model).__name__, "inputs": list(subject.second), **trial(subject)}
    versions = {each: version(each) for each in (library, "torch")}
    return Row(library, name, seconds=round(time.process_time() - start, 1), versions=versions, **fields)


def _module(library):
    return importlib.import_module(f"tests.sweep.{library}_models")
