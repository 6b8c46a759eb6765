"""Compiles the kernels of quantized weights to a cubin, as a launch on a GPU would. It needs no GPU.

Usage: python -m tests.backends.compile_quantized CAPABILITY DTYPE ENCODING... Prints a line of JSON for each
variant of a kernel: its registers, its spilled bytes, and the widths of its loads in bits.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from meshwright.backends.cuda.fused import rows
from meshwright.backends.cuda.quantized.packed import TritonPacked
from tests.backends.packed_weights import ENCODINGS, weight_of


def facts(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.run([knobs.nvidia.nvdisasm.path, file.name], capture_output=True, text=True).stdout
    loads = re.findall(r"\bLDG(?:STS)?\.E\S*?(\d*)(?:\.CONSTANT)? ", code)
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "loads": Counter(bits or "32" for bits in loads),
        "rounds_or_races": bool(re.search(r"tf32|\batom\.|\bred\.global", compiled.asm["ptx"])),
    }


def use(encoding, shape, dtype, counts, **options):
    packed = weight_of(encoding, shape, dtype, "cpu", **options).packed
    packed = packed.as_kind(TritonPacked, dtype=dtype, is_stack=len(shape) == 3)
    packed.dense(dtype)
    for count in counts:
        x = torch.empty(count, packed.columns, dtype=dtype)
        if packed.is_stack:
            packed.multiply_grouped(x, torch.zeros(packed.experts, dtype=torch.int32))
        else:
            packed.multiply(x, torch.empty(packed.rows, dtype=dtype) if count % 2 else None)
            packed.lookup(torch.zeros(count, dtype=torch.long), dtype)


def main():
    capability, dtype, seen = int(sys.argv[1]), getattr(torch, sys.argv[2]), set()

    def compile_only(kernel, grid, *arguments, warps):
        compiled = kernel.run(*arguments, grid=grid, warmup=True, num_warps=warps)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps({"weight": weight, "kernel": kernel.fn.__name__, **facts(compiled)}), flush=True)

    rows.launch = compile_only
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    for weight in sys.argv[3:]:
        name, _, variant = weight.partition(":")
        experts = (5,) * (variant == "experts")
        options = {"is_shuffled": variant == "shuffled"}
        use(ENCODINGS[name], (*experts, 64, 1024), dtype, (1, 7, 100), **options)
        weight = "another size"
        use(ENCODINGS[name], (*experts, 1, 264), dtype, (1, 16, 96), **options)


if __name__ == "__main__":
    main()
