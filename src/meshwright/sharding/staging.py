"""The buffers through which a collective changes a tensor's layout. Plans count what the ranks allocate."""

AT_ONCE_BYTES = 4 << 20
"""Up to here the number of calls matters more than the memory, as for the logits of a decoding step."""
SMALLEST_BYTES = 1 << 20
_PARTS = 11
"""Of its result: under a tenth."""


def staging_bytes(result: int, at_once: int) -> int:
    """For a result of that many bytes, which would need `at_once` to go through in one call."""
    return at_once if at_once <= AT_ONCE_BYTES else min(at_once, max(result // _PARTS, SMALLEST_BYTES))
