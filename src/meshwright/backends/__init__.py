"""What differs by device: an ordered list of passes over a rank's graph, and the kernels that they call."""
