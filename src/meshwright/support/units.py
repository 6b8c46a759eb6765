"""Amounts of memory as people write them."""

import math
import re

from meshwright.errors import MeshwrightError

_PREFIXES = " KMGT"


def parse_bytes(amount: object) -> int:
    """Bytes from a number or from text such as `"20GiB"` or `"1.5 GB"`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([KMGT])(i?))?B?", str(amount).strip(), re.IGNORECASE)
    number, prefix, is_binary = match.groups() if match else (0, None, None)
    size: float = float(number) * (1024 if is_binary else 1000) ** _PREFIXES.index((prefix or " ").upper())
    if not 1 <= size < math.inf:
        raise MeshwrightError(f"{amount!r} is not an amount of memory. Give bytes, or text such as 20GiB.")
    return int(size)


def format_bytes(size: float) -> str:
    power = next((power for power in (4, 3, 2, 1) if size >= 1024**power), 0)
    return f"{size / 1024**power:.1f} {_PREFIXES[power]}iB" if power else f"{size:.0f} bytes"
