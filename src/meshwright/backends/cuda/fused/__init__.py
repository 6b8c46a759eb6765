"""Triton kernels for the chains that `backends.fusion` finds. Importing any of these imports Triton."""
