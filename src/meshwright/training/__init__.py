"""The calls of a training loop: the step, gradient clipping, pipelines and checkpoints."""
