"""Kernels for Ascend: CANN's operators, its file formats, and building with its operator library."""
