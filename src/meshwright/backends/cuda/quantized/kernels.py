"""The kernels. No size is specialized, so the code that passed its trial serves every later call.

Where a product has too few programs to fill the device, its sum is split. Each program then writes a term in
float32, and `add_terms` adds those in a fixed order.
"""

import triton
import triton.language as tl

from meshwright.backends.cuda.quantized.reading import (
    byte_level,
    columns_at,
    narrow_codes,
    narrow_level,
    row_start,
    step_and_offset,
    values,
    whole_number,
)

_SIZES = ["rows", "columns", "experts", "tiles", "words", "groups", "blocks"]
_OF_PRODUCTS = [*_SIZES, "count", "stretch", "has_bias"]


# fmt: off
@triton.jit(do_not_specialize=[*_SIZES, "expert", "first", "count"], do_not_specialize_on_alignment=["ids"])
def dequantize(
    result, ids, expert, first, count, arrays, tables, rows, columns, experts, tiles, words, groups, blocks,
    FORM: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
):
    # fmt: on
    """The rows at `ids`, or else those from the tile `first`."""
    sizes, across = (tiles, words, groups, blocks), tl.cdiv(words, WORDS)
    at, word = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * WORDS
    row = first * 16 + at if ids is None else tl.load(ids + at, at < count, 0)
    found = values(arrays, tables, sizes, expert, row, word, FORM, WORDS).to(result.dtype.element_ty)
    column, exists = columns_at(tables, sizes, expert, word * 8 + tl.arange(0, WORDS * 8))
    places = result + row_start(tables, sizes, columns, at)[:, None] + column[None, :]
    tl.store(places, tl.trans(found), (at < count)[:, None] & exists[None, :])


@triton.jit
def _finish(total, result, terms, bias, has_bias, count, rows, at, row, inside):
    place = at.to(tl.int64) * rows + row
    if tl.num_programs(1) == 1:
        total += tl.load(bias + row, (row < rows) & (has_bias != 0), 0.0).to(tl.float32)
        tl.store(result + place, total.to(result.dtype.element_ty), inside)
    else:
        tl.store(terms + tl.program_id(1).to(tl.int64) * count * rows + place, total, inside)


@triton.jit(do_not_specialize=["has_bias", "rows", "size", "splits"], do_not_specialize_on_alignment=["bias"])
def add_terms(result, terms, bias, has_bias, rows, size, splits, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(bias + place % rows, (place < size) & (has_bias != 0), 0.0).to(tl.float32)
    for split in range(splits):
        total += tl.load(terms + split * size + place, place < size, 0.0)
    tl.store(result + place, total.to(result.dtype.element_ty), place < size)


@triton.jit
def _input(x, tables, sizes, expert, word, column, COLUMN: tl.constexpr):
    """At `column`, which is `COLUMN` or the odd one after it. Equal loads of four numbers become one."""
    if tables[2] is None and x.dtype.element_ty.primitive_bitwidth == 16:
        four = tl.load(x.to(tl.pointer_type(tl.int64)) + word * 2 + COLUMN // 4, word < sizes[1], 0)
        found = (four >> (column % 4 * 16)).to(tl.int16).to(x.dtype.element_ty, bitcast=True)
    else:
        own, exists = columns_at(tables, sizes, expert, word * 8 + column)
        found = tl.load(x + own, exists, 0.0)
    return found.to(tl.float32)


# fmt: off
@triton.jit(do_not_specialize=_OF_PRODUCTS, do_not_specialize_on_alignment=["bias", "ends"])
def row_by_row(
    x, result, terms, bias, has_bias, ends, count, stretch,
    arrays, tables, rows, columns, experts, tiles, words, groups, blocks,
    FORM: tl.constexpr, EXPERTS: tl.constexpr, SLOTS: tl.constexpr,
):
    # fmt: on
    """A program streams one tile past one row of `x`, and scales each slot's sum instead of each weight.

    A slot is a word. Of 8 bits it is a word's even or odd columns, so that neighbours read a whole sector.
    """
    sizes, at, expert = (tiles, words, groups, blocks), tl.program_id(2), tl.zeros((), tl.int32)
    start = tl.program_id(1) * stretch
    stop = tl.minimum(start + stretch, words)
    if ends is not None:
        each = tl.arange(0, EXPERTS)
        expert = tl.sum((tl.load(ends + each, each < experts, count) <= at).to(tl.int32))
        stop = tl.where(expert < experts, stop, start)
    PARTS: tl.constexpr = 2 if FORM[0] == 8 else 1
    slot, lane = tl.arange(0, SLOTS)[:, None], tl.arange(0, 16)[None, :]
    tile = expert.to(tl.int64) * tiles + tl.program_id(0)
    x += row_start(tables, sizes, columns, at)
    total = tl.zeros((SLOTS, 16), tl.float32)
    for first in range(start, stop, SLOTS // PARTS):
        word = first + slot // PARTS
        clamped = tl.minimum(word, words - 1)
        if FORM[0] != 8:
            low, high = narrow_codes(arrays, (tile * words + clamped) * 16 + lane, FORM)
        step, offset = step_and_offset(arrays, tables, sizes, expert, tile, lane, clamped)
        products, inputs = tl.zeros((SLOTS, 16), tl.float32), tl.zeros((SLOTS, 1), tl.float32)
        for column in tl.static_range(0, 8, PARTS):
            own = column + slot % PARTS if FORM[0] == 8 else column
            if FORM[0] == 8:
                level = byte_level(arrays, ((tile * words + clamped) * 8 + own) * 16 + lane, FORM)
            elif FORM[0] == 4 and arrays[6] is None:  # four codes are within a mantissa without a shift
                bits = (low >> (column // 4 * 16)) & (15 << (column % 4 * 4))
                level = whole_number(bits, column % 4 * 4, FORM[1], has_bias // 2)
            else:
                level = narrow_level(arrays, low, high, column, FORM)
            value = _input(x, tables, sizes, expert, word, own, column)
            products += level * value
            inputs += value
        total += products * step
        if arrays[3] is not None or arrays[5] is not None:
            total -= offset * inputs
    row = tl.program_id(0) * 16 + tl.arange(0, 16)
    _finish(tl.sum(total, 0), result, terms, bias, has_bias, count, rows, at, row, row < rows)


@triton.jit
def _rows_of_one_expert(ends, experts, count, block, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr):
    """The expert, and where this block's rows start and stop. Rows past the `ends` are one expert more."""
    each = tl.arange(0, EXPERTS)
    stops = tl.minimum(tl.load(ends + each, each < experts, count), count).to(tl.int32)
    starts = tl.minimum(tl.load(ends + each - 1, (each > 0) & (each <= experts), count), count).to(tl.int32)
    starts = tl.where(each == 0, 0, starts)
    needed = tl.cdiv(stops - starts, HEIGHT)
    place = block - (tl.cumsum(needed, 0) - needed)
    is_own = (place >= 0) & (place < needed)
    start, stop = tl.sum(tl.where(is_own, starts + place * HEIGHT, 0)), tl.sum(tl.where(is_own, stops, 0))
    return tl.sum(tl.where(is_own, each, 0)), start, stop


# fmt: off
@triton.jit(do_not_specialize=_OF_PRODUCTS, do_not_specialize_on_alignment=["bias", "ends"])
def in_blocks(
    x, result, terms, bias, has_bias, ends, count, stretch,
    arrays, tables, rows, columns, experts, tiles, words, groups, blocks,
    FORM: tl.constexpr, EXPERTS: tl.constexpr, HEIGHT: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
):
    # fmt: on
    """`HEIGHT` rows of `x` by `ROWS` of the weight, on tensor cores unless they are float32."""
    sizes, down = (tiles, words, groups, blocks), tl.num_programs(0) // tl.cdiv(rows, ROWS)
    block, row = tl.program_id(0) % down, tl.program_id(0) // down * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(1) * stretch
    stop = tl.minimum(start + stretch, words)
    expert, top, bottom = tl.zeros((), tl.int32), block * HEIGHT, count
    if ends is not None:
        expert, top, bottom = _rows_of_one_expert(ends, experts, count, block, EXPERTS, HEIGHT)
        stop = tl.where((expert < experts) & (top < bottom), stop, start)
    at = (top + tl.arange(0, HEIGHT))[:, None]
    x += row_start(tables, sizes, columns, at)
    total = tl.zeros((HEIGHT, ROWS), tl.float32)
    for first in range(start, stop, WORDS):
        word = tl.multiple_of(first, WORDS)
        column, exists = columns_at(tables, sizes, expert, word * 8 + tl.arange(0, WORDS * 8))
        inputs = tl.load(x + column[None, :], (at < bottom) & exists[None, :], 0.0)
        weight = values(arrays, tables, sizes, expert, row, word, FORM, WORDS).to(inputs.dtype)
        total = tl.dot(inputs, weight, total, input_precision="ieee")
    inside = (at < bottom) & (row < rows)[None, :]
    _finish(total, result, terms, bias, has_bias, count, rows, at, row[None, :], inside)
