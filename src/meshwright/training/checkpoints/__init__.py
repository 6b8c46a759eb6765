"""Checkpoints that resume under any mesh and strategy."""
