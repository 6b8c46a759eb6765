"""Find out what is broken on this machine. Only its child processes touch a device or import torch."""
