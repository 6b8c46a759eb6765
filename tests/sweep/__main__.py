"""`python -m tests.sweep ROWS [NAME ...]` tries the architectures that the file ROWS has no result for."""

import argparse
import gc
import logging
import os
import sys
import tempfile
import warnings
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from tests.sweep.rows import append_row, read_rows
from tests.sweep.table import write_table


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("rows", type=Path, help="the file of results, which is added to")
    parser.add_argument("names", nargs="*", help="try these whether or not they have a result; globs work")
    parser.add_argument("--library", action="append", help="transformers (the default), diffusers or timm")
    parser.add_argument(
        "--again", action="append", default=[], help='also try those with this outcome, or "failing"'
    )
    parser.add_argument("--seconds", type=int, default=120, help="the limit on a trial's processor time")
    parser.add_argument("--table", type=Path, help="try nothing, and write the results into this page")
    return parser.parse_intermixed_args()


def wanted(keys, rows, options):
    if options.names:
        matches = (key for name in options.names for key in keys if fnmatch(key.partition("/")[2], name))
        return list(dict.fromkeys(matches))
    again = (
        {row.outcome for row in rows.values()} - {"works"} if "failing" in options.again else options.again
    )
    return [key for key in keys if key not in rows or rows[key].outcome in again]


def sweep(options):
    gc.set_threshold(200_000)
    import torch

    from tests.sweep.catalogue import keys_of
    from tests.sweep.runner import run

    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    rows = read_rows(options.rows)
    keys = [key for library in options.library or ["transformers"] for key in keys_of(library)]
    for row in run(wanted(keys, rows, options), options.seconds):
        append_row(options.rows, row)
        print(f"{row.key}: {row.outcome} ({row.seconds} s)", row.detail, *row.gaps, flush=True)


def publish(options):
    from tests.sweep.catalogue import keys_of

    rows = read_rows(options.rows)
    write_table(options.table, rows.values(), [key for key in keys_of("transformers") if key not in rows])


def main():
    options = parse()
    options.rows.parent.mkdir(parents=True, exist_ok=True)
    if options.table:
        publish(options)
    else:
        with tempfile.TemporaryDirectory() as cache:
            os.environ.update(MESHWRIGHT_CACHE=cache, HF_HUB_OFFLINE="1")
            sweep(options)
    outcomes = Counter(row.outcome for row in read_rows(options.rows).values())
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit(1 if options.table and outcomes["wrong"] else 0)


if __name__ == "__main__":
    main()
