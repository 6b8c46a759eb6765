# The cases that need a real accelerator.
