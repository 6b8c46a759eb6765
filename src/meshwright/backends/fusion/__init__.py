"""Finds the chains of operators that accelerators run as one kernel. Each backend brings the kernels."""
