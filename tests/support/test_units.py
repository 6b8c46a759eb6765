import pytest

from meshwright.errors import MeshwrightError
from meshwright.support.units import parse_bytes


@pytest.mark.parametrize(
    ("amount", "size"), [("20GiB", 20 << 30), ("1.5 gb", 1_500_000_000), (8e10, 80 * 10**9), (1, 1)]
)
def test_an_amount_of_memory(amount, size):
    assert parse_bytes(amount) == size


@pytest.mark.parametrize("amount", [0, -1, 0.9, "0.5", "1e999", "1e300TiB", float("nan"), "lots", True])
def test_what_is_no_amount_of_memory(amount):
    with pytest.raises(MeshwrightError, match="is not an amount of memory"):
        parse_bytes(amount)
