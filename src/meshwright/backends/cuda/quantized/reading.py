"""How a kernel reads a `Packed`.

`arrays` are its codes, high bits, scales, zero points, subscales, minima and levels. `tables` are its groups,
blocks and order. `sizes` count its tiles, words, groups and blocks. `FORM` has its encoding's bits, zero and
whether it is a float. A `tile` counts through all experts and has 64 bits, and a `lane` is a row of a tile.

Indices past the end are clamped and not masked, which keeps loads wide. Their input is zero.
"""

import triton
import triton.language as tl


@triton.jit
def whole_number(bits, SHIFT: tl.constexpr, ZERO: tl.constexpr, unseen_zero=0):
    """`(bits >> SHIFT) - ZERO` as a float, by way of its mantissa: a GPU is slow to convert integers.

    An instruction has room for one constant. A zero that the compiler cannot see puts the exponent in a
    register, and the mask that made `bits` then costs nothing.
    """
    return (bits | (((150 - SHIFT) << 23) + unseen_zero)).to(tl.float32, bitcast=True) - (
        (1 << (23 - SHIFT)) + ZERO
    )


@triton.jit
def narrow_codes(arrays, at, FORM: tl.constexpr):
    """The low and the high bits of a word's eight codes."""
    low = tl.load(arrays[0].to(tl.pointer_type(tl.int32)) + at)
    high = low
    if FORM[0] == 5:
        high = tl.load(arrays[1] + at).to(tl.int32)
    elif FORM[0] == 6:
        high = tl.load(arrays[1].to(tl.pointer_type(tl.uint16)) + at).to(tl.int32)
    return low, high


@triton.jit
def narrow_level(arrays, low, high, column, FORM: tl.constexpr):
    code = (low >> (4 * column)) & 15
    if FORM[0] > 4:
        code |= ((high >> ((FORM[0] - 4) * column)) & ((1 << (FORM[0] - 4)) - 1)) << 4
    return whole_number(code, 0, FORM[1]) if arrays[6] is None else tl.load(arrays[6] + code)


@triton.jit
def byte_level(arrays, at, FORM: tl.constexpr):
    code = tl.load(arrays[0] + at).to(tl.int32)
    if FORM[2]:  # the bits of e4m3 are those of a float16 that is 256 times smaller
        bits = tl.where((code & 127) == 127, 0, (code + (code & 128)) << 7)
        level = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif arrays[6] is None:
        level = whole_number(code ^ 128, 0, 128 + FORM[1])
    else:
        level = tl.load(arrays[6] + code)
    return level


@triton.jit
def _small_number(pointer):
    return whole_number(tl.load(pointer).to(tl.int32) + 128, 0, 128)


@triton.jit
def step_and_offset(arrays, tables, sizes, expert, tile, lane, word):
    group = tl.load(tables[0] + expert.to(tl.int64) * sizes[1] + word)
    block = group if arrays[4] is None else tl.load(tables[1] + group)
    of_group, of_block = (tile * sizes[2] + group) * 16 + lane, (tile * sizes[3] + block) * 16 + lane
    step = tl.load(arrays[2] + of_block).to(tl.float32)
    offset = step if arrays[5] is None else tl.load(arrays[5] + of_block).to(tl.float32)
    if arrays[3] is not None:
        offset *= _small_number(arrays[3] + of_group)
    if arrays[4] is not None:
        step *= _small_number(arrays[4] + of_group)
    return step, offset


@triton.jit
def values(arrays, tables, sizes, expert, row, first, FORM: tl.constexpr, WORDS: tl.constexpr):
    """float32 `[places, rows]`, for `WORDS` words from the `first`."""
    word = tl.minimum(first + tl.arange(0, WORDS), sizes[1] - 1)[:, None]
    tile = (expert.to(tl.int64) * sizes[0] + tl.minimum(row // 16, sizes[0] - 1))[None, :]
    lane, column = (row % 16)[None, :], tl.arange(0, 8)[None, :, None]
    if FORM[0] == 8:
        level = byte_level(arrays, ((tile * sizes[1] + word) * 128 + lane)[:, None, :] + column * 16, FORM)
    else:
        low, high = narrow_codes(arrays, (tile * sizes[1] + word) * 16 + lane, FORM)
        level = narrow_level(arrays, low[:, None, :], high[:, None, :], column, FORM)
    step, offset = step_and_offset(arrays, tables, sizes, expert, tile, lane, word)
    found = level * step[:, None, :]
    if arrays[3] is not None or arrays[5] is not None:
        found -= offset[:, None, :]
    return tl.reshape(found, (WORDS * 8, row.shape[0]))


@triton.jit
def columns_at(tables, sizes, expert, place):
    """The column in each place, and whether there is one."""
    column, exists = place, place < sizes[1] * 8
    if tables[2] is not None:
        column = tl.load(tables[2] + expert.to(tl.int64) * sizes[1] * 8 + place, exists, -1)
        exists = column >= 0
    return column, exists


@triton.jit
def row_start(tables, sizes, columns, row):
    """In a dense matrix. Where the columns are in order they are whole words, which shows their alignment."""
    return row.to(tl.int64) * (sizes[1] * 8 if tables[2] is None else columns)
