"""Attention over a preallocated KV cache in pages, with every length on the device.

A step's tokens are packed along one dim, whichever requests they belong to. No shape and no host number
depends on how long a request is, so one captured graph serves every step of a batch size.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.cudnn import without_cudnn_attention

TARGET = "meshwright.paged_attention.default"
_MOST_SCORES = 1 << 26
"""That are held at one time."""

_known: ContextVar[tuple[object, Sequence[int]]] = ContextVar("known", default=(None, ()))
_LIBRARY = torch.library.Library("meshwright", "FRAGMENT")
_LIBRARY.define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) key_pages, Tensor(b!) value_pages, "
    "Tensor page_table, Tensor slots, Tensor starts, Tensor positions, Tensor? requests, Tensor? sinks, "
    "float scale, float? softcap) -> Tensor"
)


def paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    requests: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    """Writes each token's key and value to its slot, and attends from its start up to its own position.

    `query`, `key`, `value` and the result are `[tokens, heads, dim]`, and the pages `[pages, page size, KV
    heads, dim]`. Row `r` of `page_table` lists the pages of request `r`. `requests` gives each token's row;
    without it, token `i` is the only one of request `i`. `slots` count through all pages. `sinks` are a logit
    for each query head that takes part in the softmax and has no value.

    This form serves any device.
    """
    write_pages(key, value, key_pages, value_pages, slots)
    if not query.numel():  # a rank with no query heads still keeps its copy of the pages whole
        return query.new_empty(*query.shape[:2], value.shape[2])
    attend = functools.partial(_attend, key_pages, value_pages, sinks, scale, softcap)
    if requests is None:
        return attend(page_table, query[:, None], starts[:, None], positions[:, None])
    most_tokens = max(1, _MOST_SCORES // (query.shape[1] * page_table.shape[1] * key_pages.shape[1]))
    parts = []
    for first, rows, tokens in _blocks(_counts_in(requests), most_tokens):
        own = slice(first, first + rows * tokens)
        table = page_table[requests[own][::tokens]]
        parts.append(
            attend(table, *(each[own].unflatten(0, (rows, -1)) for each in (query, starts, positions)))
        )
    return torch.cat(parts)


@contextlib.contextmanager
def knowing_counts(requests: Tensor, counts: Sequence[int]) -> Iterator[None]:
    """Tells how many tokens each request has in turn, which spares the host a look at `requests`."""
    token = _known.set(((requests.data_ptr(), len(requests)), counts))
    try:
        yield
    finally:
        _known.reset(token)


def _counts_in(requests: Tensor) -> Sequence[int]:
    subject, counts = _known.get()
    if subject == (requests.data_ptr(), len(requests)):
        return counts
    return [len(list(run)) for _, run in itertools.groupby(requests.tolist())]


def _blocks(counts: Sequence[int], most_tokens: int) -> Iterator[tuple[int, int, int]]:
    """The first token, the requests and the tokens of each: single tokens together, and others apart."""
    first = 0
    for is_single, run in itertools.groupby(counts, lambda count: count == 1):
        for count in [len(list(run))] if is_single else run:
            for done in range(0, count, most_tokens):
                size = min(most_tokens, count - done)
                yield (first + done, size, 1) if is_single else (first + done, 1, size)
            first += count


def _attend(
    key_pages: Tensor,
    value_pages: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    table: Tensor,
    query: Tensor,
    starts: Tensor,
    positions: Tensor,
) -> Tensor:
    """For `[requests, tokens, heads, dim]` queries, with a row of `table` for each request."""
    (count, tokens, heads, _), (_, page, kv_heads, _) = query.shape, key_pages.shape
    hidden = hidden_places(starts.flatten(), positions.flatten(), table.shape[1] * page).view(
        count, tokens, -1
    )
    # What another request has left in a page may be NaN, which a weight of 0 would not cancel.
    unseen = hidden.all(1)[:, :, None, None]
    keys, values = (
        pages[table].flatten(1, 2).masked_fill_(unseen, 0).transpose(1, 2)
        for pages in (key_pages, value_pages)
    )
    # The query heads that share a KV head take the place of its rows, so no key is repeated.
    rows = query.transpose(1, 2).reshape(count, kv_heads, -1, query.shape[3])
    hidden = hidden[:, None] if tokens == 1 else hidden.repeat(1, heads // kv_heads, 1)[:, None]
    if sinks is None and softcap is None:
        with without_cudnn_attention():
            attended = F.scaled_dot_product_attention(rows, keys, values, ~hidden, scale=scale)
    else:
        scores = (rows @ keys.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
        scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            each_row = sinks[:, None].expand(-1, tokens).reshape(kv_heads, -1, 1)
            scores = torch.cat([scores, each_row.expand(count, -1, -1, -1)], -1)
        attended = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
    return attended.reshape(count, heads, tokens, -1).transpose(1, 2).flatten(0, 1).contiguous()


def write_pages(key: Tensor, value: Tensor, key_pages: Tensor, value_pages: Tensor, slots: Tensor) -> None:
    for pages, new in ((key_pages, key), (value_pages, value)):
        pages.view(pages.shape[:2].numel(), *pages.shape[2:]).index_put_((slots,), new)


def hidden_places(starts: Tensor, positions: Tensor, capacity: int) -> Tensor:
    """`[tokens, 1, 1, capacity]`: true for the places of its request that a token does not see."""
    places = torch.arange(capacity, dtype=positions.dtype, device=positions.device)
    return ((places < starts[:, None]) | (places > positions[:, None]))[:, None, None]


def _shape(
    query: Tensor, key: Tensor, value: Tensor, key_pages: Tensor, value_pages: Tensor, *_: Any
) -> Tensor:
    for pages, new in ((key_pages, key), (value_pages, value)):
        if pages.shape[2:] != new.shape[1:]:
            raise ValueError(f"pages of {list(pages.shape[2:])} cannot hold {list(new.shape[1:])}")
    return query.new_empty(*query.shape[:2], value.shape[2])


_LIBRARY.impl("paged_attention", paged_attention, "CompositeExplicitAutograd")
torch.library.register_fake("meshwright::paged_attention", _shape, lib=_LIBRARY)
