"""The blinded review by clinicians (the paper's sections 4.6 and 6.2)."""

MAX_REVIEWER_COUNT = 100
"""Defined here so that the command line can import it without importing NumPy or pandas."""
