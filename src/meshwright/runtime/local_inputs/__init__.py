"""`inputs="local"`: each rank passes its part of the batch, and gets its part of the outputs."""
