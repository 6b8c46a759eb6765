"""A model's weights: reading slices of files, filling a model on `meta`, shards, and export."""
