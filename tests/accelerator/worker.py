"""Run by the launcher on each rank: the cases of one placement, until one fails.

After a failure the ranks may be out of step and the device unusable, so the rest get a new job.
"""

import faulthandler
import fnmatch
import json
import os
import re
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch

import meshwright as mw
from meshwright.distributed.init import current_job
from tests.accelerator import standin
from tests.accelerator.case import Skip, all_cases

_OURS = (str(Path(mw.__file__).parent), str(Path(__file__).parent))
_SLOWDOWN_ON_STANDIN = 4


def main(folder):
    order = json.loads((folder / "order.json").read_text())
    placement = order["placement"]

    def tell(**news):
        with open(folder / f"rank-{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps(news, default=str), file=file)

    cases = [
        each
        for each in all_cases(Path(order["cases"]))
        if placement in each.on
        and each.name not in order["done"]
        and any(fnmatch.fnmatch(f"{placement}:{each.name}", pattern) for pattern in order["only"])
    ]
    tell(planned=[each.name for each in cases])
    if not cases:
        return
    # Ranks that share a card are told that their collectives are slow. No other job has a cause to warn.
    is_shared = placement == "shared"
    outcome = attempt(mw.init, ".*" if is_shared or order["is_sliced"] else None, order["cases"])
    tell(joined=outcome | {"figures": {}})
    if mw.device().type == "cpu":
        raise RuntimeError("The job runs on the CPU.")

    for each in cases:
        scratch = folder / each.name
        scratch.mkdir(exist_ok=True)
        tell(started=each.name)
        faulthandler.dump_traceback_later(
            each.seconds * (_SLOWDOWN_ON_STANDIN if standin.guise() else 1), exit=True
        )
        outcome = attempt(lambda: _run(each, scratch), each.expected_warnings(placement), order["cases"])  # noqa: B023
        tell(finished=each.name, outcome=outcome)
        if outcome["raised"]:
            os._exit(1)
        current_job().numbers(0)
    faulthandler.cancel_dump_traceback_later()


def _run(case, folder):
    torch.manual_seed(0)
    figures = case.function(folder)
    torch.get_device_module(mw.device()).synchronize()  # a kernel's fault shows only now
    return figures


def attempt(function, expected, cases):
    start, outcome = time.perf_counter(), {"result": "passed", "detail": "", "figures": {}, "raised": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome["figures"] = function() or {}
        except Skip as reason:
            outcome |= {"result": "skipped", "detail": str(reason)}
        except BaseException:
            outcome |= {"result": "failed", "detail": traceback.format_exc(), "raised": True}
    unexpected = [
        str(each.message)
        for each in caught
        if each.filename.startswith((*_OURS, cases))
        and not issubclass(each.category, (DeprecationWarning, FutureWarning, ResourceWarning))
        and not (expected and re.search(expected, str(each.message)))
    ]
    if unexpected and outcome["result"] == "passed":
        outcome |= {"result": "failed", "detail": f"The fast path was expected, but: {unexpected[0]}"}
    said = list(dict.fromkeys(str(each.message) for each in caught))
    return outcome | {"warnings": said, "seconds": round(time.perf_counter() - start, 1)}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
