"""Serving a split model: one scheduler on rank 0, and the server and the commands in front of it."""
