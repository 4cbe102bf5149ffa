"""Validated settings. Nothing here imports torch."""
