"""Attention over a preallocated KV cache in pages, with every length on the device.

A step's tokens are packed along one dim, whichever requests they belong to. No shape and no host number
depends on how long a request is, so one captured graph serves every step of a batch size.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from meshwright.backends.cudnn import without_cudnn_attention

TARGET = "meshwright.paged_attention.default"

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

    This form serves any device. Pages must hold finite numbers even where nothing has been written.
    """
    write_pages(key, value, key_pages, value_pages, slots)
    if not query.numel():  # a rank with no query heads still keeps its copy of the pages whole
        return query.new_empty(*query.shape[:2], value.shape[2])
    table = page_table if requests is None else page_table[requests]
    keys, values = (pages[table].flatten(1, 2).transpose(1, 2) for pages in (key_pages, value_pages))
    hidden = hidden_places(starts, positions, keys.shape[2])
    # The query heads that share a KV head take the place of its rows, so no key is repeated.
    rows = query.unflatten(1, (key.shape[1], -1))
    if sinks is None and softcap is None:
        with without_cudnn_attention():
            attended = F.scaled_dot_product_attention(rows, keys, values, ~hidden, scale=scale)
    else:
        scores = (rows @ keys.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
        scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(*rows.shape[1:3], 1).expand(len(rows), -1, -1, -1)], -1)
        attended = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values
    return attended.flatten(1, 2).contiguous()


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
