"""Accelerate, transformers' `Trainer` and TRL on split models."""
