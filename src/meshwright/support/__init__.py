"""Helpers that know nothing of models or devices. Never imports torch."""
