"""The names and meanings of the numbers that AscendCL and HCCL return."""

import functools
from pathlib import Path
from typing import NamedTuple


class Status(NamedTuple):
    name: str
    meaning: str


@functools.cache
def _table(name: str) -> dict[int, Status]:
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()[1:]
    return {int(code): Status(*rest) for code, *rest in (line.split("\t") for line in lines)}


def acl_codes() -> dict[int, Status]:
    return _table("acl_error_codes.tsv")


def hccl_codes() -> dict[int, Status]:
    return _table("hccl_result_codes.tsv")
