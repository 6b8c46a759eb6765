"""NVIDIA GPUs, and others that torch calls `cuda`."""
