"""How the process of a rank starts and ends, for the commands that load a model."""

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

from meshwright.errors import MeshwrightError, RankError
from meshwright.hf.import_structure import import_transformers
from meshwright.support.progress import Progress

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""A tokenizer and a plan are mostly objects that stay too."""


def is_first_rank() -> bool:
    return os.environ.get("RANK") == "0"


@contextlib.contextmanager
def importing(quiet: bool) -> Iterator[None]:
    # Importing makes millions of objects that stay, and looking among them for garbage takes a fifth longer.
    gc.disable()
    with Progress(is_first_rank() and not quiet).stage("Importing torch and transformers"):
        import_transformers()
        yield
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except RankError:
        raise  # a consequence of another rank's failure, which the launcher will name
    except MeshwrightError as error:
        from meshwright.launch import refuse

        refuse(str(error))
