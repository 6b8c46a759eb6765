"""Paged attention in Triton. A request's keys are dealt to several programs, whose softmaxes are then merged.

That is Flash-Decoding (Dao et al., 2023). The number of programs follows from shapes alone, and each finds
its own keys from the lengths on the device.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from meshwright.backends.paged_attention import write_pages

_FEWEST_KEYS_IN_A_PART = 64
_MOST_PARTS = 32


@triton.jit
def _capped(scores, softcap, CAPS: tl.constexpr):
    if CAPS:
        scores = softcap * (2.0 / (1.0 + tl.exp(-2.0 * scores / softcap)) - 1.0)
    return scores


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    query, key, value, key_pages, value_pages, page_table, slots, starts, positions, requests, sinks,
    result, log_sums,
    query_token, query_head, key_token, key_head, value_token, value_head, table_stride, scale, softcap,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, VALUE_COLUMNS: tl.constexpr,
    KEYS: tl.constexpr, IS_PACKED: tl.constexpr, HAS_SINKS: tl.constexpr, CAPS: tl.constexpr,
    IN_PARTS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One part of one token's keys, for the query heads of one KV head."""
    token, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    parts = tl.num_programs(2)
    rows, columns, value_columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.arange(0, VALUE_COLUMNS)
    is_row, is_column, is_value_column = rows < GROUP, columns < DIM, value_columns < VALUE_DIM
    heads = head * GROUP + rows
    queries = tl.load(
        query + token * query_token + heads[:, None] * query_head + columns[None, :],
        is_row[:, None] & is_column[None, :],
        0.0,
    ).to(tl.float32)

    # The token's own key comes from the arguments, so no program reads what this launch writes.
    own_key = tl.load(key + token * key_token + head * key_head + columns, is_column, 0.0)
    own_value = tl.load(value + token * value_token + head * value_head + value_columns, is_value_column, 0.0)
    is_first = part == 0
    if not IS_PACKED:
        home = tl.load(slots + token).to(tl.int64) * KV_HEADS + head
        tl.store(key_pages + home * DIM + columns, own_key, is_column & is_first)
        tl.store(value_pages + home * VALUE_DIM + value_columns, own_value, is_value_column & is_first)
    own_score = _capped(tl.sum(queries * own_key.to(tl.float32)[None, :], 1) * scale, softcap, CAPS)
    top = tl.where(is_first, own_score, -1e30)
    total = tl.where(is_first, tl.full([ROWS], 1.0, tl.float32), 0.0)
    sums = total[:, None] * own_value.to(tl.float32)[None, :]
    if HAS_SINKS:
        sink = tl.load(sinks + heads, is_row, 0.0).to(tl.float32)
        new_top = tl.where(is_first, tl.maximum(top, sink), top)
        fade = tl.exp(top - new_top)
        total = total * fade + tl.exp(tl.where(is_first, sink - new_top, -1e30))
        sums, top = sums * fade[:, None], new_top

    request = tl.load(requests + token).to(tl.int64) if IS_PACKED else token
    start, end = tl.load(starts + token).to(tl.int32), tl.load(positions + token).to(tl.int32)
    share = tl.cdiv(end - start, parts * KEYS) * KEYS
    start = start + part * share
    end = tl.minimum(end, start + share)
    while start < end:
        places = start + tl.arange(0, KEYS)
        is_key = places < end
        pages = tl.load(page_table + request * table_stride + places // PAGE, is_key, 0).to(tl.int64)
        homes = (pages * PAGE + places % PAGE) * KV_HEADS + head
        keys = tl.load(
            key_pages + homes[None, :] * DIM + columns[:, None], is_key[None, :] & is_column[:, None], 0.0
        )
        values = tl.load(
            value_pages + homes[:, None] * VALUE_DIM + value_columns[None, :],
            is_key[:, None] & is_value_column[None, :],
            0.0,
        )
        scores = tl.dot(queries, keys.to(tl.float32), input_precision=PRECISION) * scale
        scores = tl.where(is_key[None, :], _capped(scores, softcap, CAPS), -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1)
        sums = sums * fade[:, None] + tl.dot(weights, values.to(tl.float32), input_precision=PRECISION)
        top = new_top
        start += KEYS

    total = tl.where(total > 0, total, 1.0)  # a part with no keys, whose `top` gives it no weight
    places = (token * (KV_HEADS * GROUP) + heads) * parts + part
    tl.store(
        result + places[:, None] * VALUE_DIM + value_columns[None, :],
        sums / total[:, None],
        is_row[:, None] & is_value_column[None, :],
    )
    if IN_PARTS:
        tl.store(log_sums + places, top + tl.log(total), is_row)


@triton.jit(do_not_specialize=["parts"])
def merge(
    partial,
    log_sums,
    result,
    parts,
    VALUE_DIM: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
    PARTS: tl.constexpr,
):
    """One query head of one token."""
    row, own, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PARTS), tl.arange(0, VALUE_COLUMNS)
    places, is_part, is_column = row * parts + own, own < parts, columns < VALUE_DIM
    logs = tl.load(log_sums + places, is_part, -1e30)
    weights = tl.exp(logs - tl.max(logs, 0))
    values = tl.load(
        partial + places[:, None] * VALUE_DIM + columns[None, :], is_part[:, None] & is_column[None, :], 0.0
    )
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + row * VALUE_DIM + columns, merged, is_column)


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
    """As the operator of this name."""
    query, key, value, page_table, slots, starts, positions = (
        _dense_rows(each) for each in (query, key, value, page_table, slots, starts, positions)
    )
    if requests is not None or not query.numel():  # a packed token may see others of the same step
        write_pages(key, value, key_pages, value_pages, slots)
    (tokens, heads, dim), (_, page, kv_heads, value_dim) = query.shape, value_pages.shape
    if not query.numel():
        return query.new_empty(tokens, heads, value_dim)
    parts = min(
        triton.cdiv(2 * _multiprocessors(query.device), tokens * kv_heads),
        triton.cdiv(page_table.shape[1] * page, _FEWEST_KEYS_IN_A_PART),
        _MOST_PARTS,
    )
    result = partial = log_sums = query.new_empty(tokens, heads, value_dim)
    if parts > 1:
        partial = query.new_empty(tokens, heads, parts, value_dim, dtype=torch.float32)
        log_sums = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    attend[tokens, kv_heads, parts](
        query, key, value, key_pages, value_pages, page_table, slots, starts, positions,
        slots if requests is None else _dense_rows(requests), query if sinks is None else _dense_rows(sinks),
        partial, log_sums, *query.stride()[:2], *key.stride()[:2], *value.stride()[:2],
        page_table.stride(0), scale, softcap or 0.0,
        **constants(heads, kv_heads, dim, value_dim, page, query.dtype),
        IS_PACKED=requests is not None, HAS_SINKS=sinks is not None, CAPS=softcap is not None,
        IN_PARTS=parts > 1,
    )  # fmt: skip
    if parts > 1:
        merge[(tokens * heads,)](partial, log_sums, result, parts, value_dim, _padded(value_dim), _MOST_PARTS)
    return result


def constants(
    heads: int, kv_heads: int, dim: int, value_dim: int, page: int, dtype: torch.dtype
) -> dict[str, int | str]:
    return {
        "KV_HEADS": kv_heads,
        "GROUP": heads // kv_heads,
        "DIM": dim,
        "VALUE_DIM": value_dim,
        "PAGE": page,
        "ROWS": _padded(heads // kv_heads),
        "COLUMNS": _padded(dim),
        "VALUE_COLUMNS": _padded(value_dim),
        "KEYS": 64 if max(dim, value_dim) <= 128 else 32,
        # TensorFloat-32 holds either kind of half exactly.
        "PRECISION": "ieee" if dtype == torch.float32 else "tf32",
    }


def _padded(size: int) -> int:
    """A block's sides are powers of two, and those of a product at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
