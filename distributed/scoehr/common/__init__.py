"""Errors, storage, progress and column primitives that every other package may use."""
