"""Fidelity metrics: how closely synthetic marginals, correlations and constraints match the real ones."""
