"""The process that the launcher starts for each rank of `meshwright generate`."""

import gc
import os
import sys

from meshwright.errors import MeshwrightError, RankError
from meshwright.hf.import_structure import import_transformers
from meshwright.hf.request import Request
from meshwright.support.progress import Progress

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
"""A tokenizer and a plan are mostly objects that stay too."""


def main() -> None:
    request = Request.from_environment()
    # Importing makes millions of objects that stay, and looking among them for garbage takes a fifth longer.
    gc.disable()
    with Progress(os.environ.get("RANK") == "0" and not request.quiet).stage(
        "Importing torch and transformers"
    ):
        import_transformers()
        from meshwright.hf.worker import generate
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        generate(request)
    except RankError:
        raise  # a consequence of another rank's failure, which the launcher will name
    except MeshwrightError as error:
        from meshwright.launch import refuse

        refuse(str(error))


if __name__ == "__main__":
    main()
