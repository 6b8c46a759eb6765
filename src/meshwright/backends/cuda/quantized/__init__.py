"""Triton's kernels for quantized weights, which read a `Packed` as it lies in memory."""
