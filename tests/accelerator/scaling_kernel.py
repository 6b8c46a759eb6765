import triton
import triton.language as tl


@triton.jit
def scale(source, target, factor, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + offsets)
    tl.store(target + offsets, (x.to(tl.float32) * factor).to(tl.bfloat16) + x)
