"""Checks between sampling and release: resample copies of real records, and scan the output for real values."""
