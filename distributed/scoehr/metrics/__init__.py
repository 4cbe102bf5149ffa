"""Fidelity, utility and privacy metrics for the output of any generator. Nothing in this package imports torch."""
