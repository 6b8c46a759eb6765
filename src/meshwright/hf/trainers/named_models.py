"""A model that a trainer is given by name. No weight is read until each rank reads its shards."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from meshwright.distributed.init import current_job
from meshwright.errors import LoadError
from meshwright.hf.reading import read_model
from meshwright.weights.lazy import fill_lazily


def lazy_model(name: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Any:
    """A plain model of transformers', in a `PeftModel` if it has an adapter."""
    model, sources, adapter = read_model(current_job(), name, trains=True, **arguments)
    if "num_labels" in arguments and not (arguments.get("model_class") or hasattr(model, "num_labels")):
        raise LoadError(
            f"{name} is a {type(model).__name__}, which has no head for num_labels=. Name a class that has "
            "one, as in model_class=AutoModelForSequenceClassification."
        )
    fill_lazily(model, sources)
    return model.eval() if adapter is None else adapter.wrapper_around(model).eval()
