"""`compile=True`. These cases take the longest, and their file's name puts them last."""

import warnings

import meshwright as mw
from tests.accelerator import standin
from tests.accelerator.case import case
from tests.accelerator.cases.generation import SIZES, same_tokens
from tests.accelerator.models import saved


@case(on=("one",), seconds=180)
def generation(folder):
    """Inductor serves no NPU and cannot build for a stand-in. There the model must say so, and be right."""
    path = saved(folder, num_hidden_layers=1)
    if mw.device().type == "cuda" and not standin.guise():
        return same_tokens(path, SIZES[:2], compile=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figures = same_tokens(path, SIZES[:1], compile=True)
    assert any("runs uncompiled" in str(each.message) for each in caught)
    return figures | {"Inductor": "did not run here; only the fall-back was checked"}
