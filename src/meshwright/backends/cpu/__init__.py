"""Runs a step of few rows on the CPU in C.

Each matrix product of such a step streams its weight through the caches, so the interpreter and torch's
dispatcher start cold for every small operator in between, and take a quarter of the time.
"""
