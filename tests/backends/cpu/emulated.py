"""A stand-in for an Arm host: the C code is built for one, and QEMU runs it.

Its structs are laid out as ours are. For each call, the memory that they point to is copied there and back.
"""

import contextlib
import ctypes
import mmap
import shutil
import struct
import subprocess
import threading
from pathlib import Path

import pytest

from meshwright.backends.cpu import abi
from meshwright.backends.cpu.library import FLAGS, compiled

PROCESSORS = {"kunpeng": ("-mcpu=tsv110", "neoverse-n1"), "arm-bf16": ("-march=armv8.6-a", "max")}
"""The compiler's flag and QEMU's name. Ascend's hosts have the first, and the second multiplies bfloat16."""
TOOLS = COMPILER, NM, QEMU = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-nm", "qemu-aarch64"
BASE, SIZE = 1 << 36, 1 << 28
QUANTIZED_BYTES = 8 * (len(abi.QUANTIZED_ARRAYS) + 8)
WIDTHS = [dtype.itemsize for dtype in abi.DTYPES]


@contextlib.contextmanager
def library(processor, folder):
    if not all(map(shutil.which, TOOLS)):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross")
    flag, model = PROCESSORS[processor]
    command, program = [COMPILER, flag, *FLAGS], folder / "emulated"
    files = [Path(__file__).with_suffix(".c"), *compiled(command, folder)]
    subprocess.run([*command, "-static", *files, "-o", program, "-lm"], check=True, capture_output=True)
    lines = subprocess.check_output([NM, program], text=True).splitlines()
    addresses = {line.split()[2]: int(line.split()[0], 16) for line in lines if " T mw_" in line}
    with open(folder / "memory", "w+b") as file:
        file.truncate(SIZE)
        start = [QEMU, "-cpu", model, program, file.name, str(SIZE), str(BASE)]
        with subprocess.Popen(start, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
            yield Library(process, mmap.mmap(file.fileno(), SIZE), addresses)


def extent(dtype, shape, strides):
    return (
        0
        if 0 in shape
        else WIDTHS[dtype] * (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)))
    )


def word_at(address):
    return ctypes.c_int64.from_address(address).value


def arrays_of(weight, expert):
    """For each pointer of a `Quantized`, the bytes behind it up to the end of this expert."""
    count = len(abi.QUANTIZED_ARRAYS)
    kind, dtype, _, rows, _, words, groups, blocks = (word_at(weight + 8 * (count + at)) for at in range(8))
    kind, rows = abi.QUANTIZED_KINDS[kind], (expert + 1) * -(-rows // 16) * 16
    sizes = {
        "codes": rows * words * (8 if kind in ("eight bits", "e4m3") else 4),
        "high": rows * words * (2 if kind == "six bits" else 1),
        **dict.fromkeys(("scales", "minima"), rows * blocks * WIDTHS[dtype]),
        **dict.fromkeys(("zeros", "subscales"), rows * groups),
        "levels": 4 * 16,
        "groups": 4 * (expert + 1) * words,
        "blocks": 4 * groups,
        "order": 32 * (expert + 1) * words,
    }
    return {weight + 8 * at: sizes[name] for at, name in enumerate(abi.QUANTIZED_ARRAYS)}


class Library:
    def __init__(self, process, memory, addresses):
        self._process, self._memory, self._lock = process, memory, threading.Lock()
        self._addresses = addresses

    def __getattr__(self, name):
        """An instruction, which only the interpreter calls."""
        return self._addresses[name]

    def mw_has_float16(self):
        return self._call("mw_has_float16", [], {}) & 1

    def mw_run(self, code, machine, end):
        pointers, first = {}, ctypes.addressof(code) + abi.Instruction.tensors.offset
        for index, instruction in enumerate(code):
            for slot, tensor in enumerate(instruction.tensors):
                if tensor:
                    _, dtype, *sizes = struct.unpack("10q", ctypes.string_at(tensor, abi.TENSOR_BYTES))
                    pointers[first + index * ctypes.sizeof(instruction) + 8 * slot] = abi.TENSOR_BYTES
                    pointers[tensor] = extent(dtype, sizes[:4], sizes[4:])
            for name, slot in (("mw_quantized_lookup", 1), ("mw_quantized_product", 2)):
                if instruction.run == self._addresses[name]:
                    pointers |= arrays_of(word_at(instruction.tensors[slot]), 0)
        structs = [(ctypes.addressof(each), ctypes.sizeof(each)) for each in (code, machine._obj)]
        return self._call("mw_run", [*structs, end], pointers) & 0xFF

    def mw_multiply(self, packed, threads):
        return self._with_product("mw_multiply", packed, {}, threads)

    def mw_multiply_quantized(self, packed, weight, expert, threads):
        own = (weight, QUANTIZED_BYTES), expert, threads
        return self._with_product("mw_multiply_quantized", packed, arrays_of(weight, expert), *own)

    def mw_dequantize(self, weight, packed, expert, first, rows, threads):
        start = ctypes.addressof(matrix := ctypes.create_string_buffer(packed))
        _, dtype, stride, _ = abi.MATRIX.unpack(packed)
        pointers = arrays_of(weight, expert) | {start: rows * stride * WIDTHS[dtype]}
        structs = (weight, QUANTIZED_BYTES), (start, len(matrix))
        self._call("mw_dequantize", [*structs, expert, first, rows, threads], pointers)

    def _with_product(self, name, packed, more_pointers, *arguments):
        product, fields = ctypes.create_string_buffer(packed), abi.PRODUCT.unpack(packed)
        start, (rows, n, k) = ctypes.addressof(product), fields[16:19]
        pointers = {
            start + 32 * index: extent(fields[4 * index + 1], shape, fields[4 * index + 2 : 4 * index + 4])
            for index, shape in enumerate([(rows, k), (n, k), (rows, n), (rows, n)])
        }
        return self._call(name, [(start, len(packed)), *arguments], pointers | more_pointers) & 0xFF

    def mw_coarsen(self, coarse, threads):
        self._with_coarse("mw_coarsen", coarse._obj, threads)

    def mw_topk(self, coarse, x, y, rows, *numbers):
        own = coarse._obj
        return self._with_coarse("mw_topk", own, (x, 4 * rows * own.k), (y, 4 * rows * own.n), rows, *numbers)

    def _with_coarse(self, name, coarse, *arguments):
        n, start = coarse.n, ctypes.addressof(coarse)
        sizes = {"w": n * coarse.k * WIDTHS[coarse.dtype], "codes": n * coarse.k}
        sizes |= dict.fromkeys(["bias", "steps", "errors"], 4 * n)
        pointers = {start + getattr(abi.Coarse, field).offset: size for field, size in sizes.items()}
        return self._call(name, [(start, ctypes.sizeof(coarse)), *arguments], pointers)

    def _call(self, name, arguments, pointers):
        """An argument is a number, or an address and a size. `pointers` has the size behind each pointer."""
        targets = {place: word_at(place) for place in pointers if word_at(place)}
        ranges = [each for each in arguments if isinstance(each, tuple)]
        ranges += [(target, pointers[place]) for place, target in targets.items()]
        spans = []
        for start, size in sorted(ranges):
            if spans and start <= spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], start + size)
            else:
                spans.append(
                    [start, start + size, spans[-1][2] + spans[-1][1] - spans[-1][0] + 128 if spans else 0]
                )
                spans[-1][2] += (start - spans[-1][2]) % 64

        def offset(address):
            return next(at + address - start for start, end, at in spans if start <= address <= end)

        words = [BASE + offset(each[0]) if isinstance(each, tuple) else each for each in arguments]
        with self._lock:
            for start, end, at in spans:
                self._memory[at : at + end - start] = ctypes.string_at(start, end - start)
            for place, target in targets.items():
                struct.pack_into("q", self._memory, offset(place), BASE + offset(target))
            self._process.stdin.write(
                struct.pack("7q", self._addresses[name], *words, *[0] * (6 - len(words)))
            )
            (result,) = struct.unpack("q", self._process.stdout.read(8))
            for place, target in targets.items():
                struct.pack_into("q", self._memory, offset(place), target)
            for start, end, at in spans:
                ctypes.memmove(start, self._memory[at : at + end - start], end - start)
        return result
