"""Splits a tiny model of each architecture that the model libraries have, and compares it with the whole."""
