"""The kernels of a plan: their descriptors, and building them ahead of time."""
