"""The job that a process belongs to: its ranks, their process groups and their collectives."""
