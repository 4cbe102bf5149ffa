"""Utility metrics, which fit models to the synthetic table, and the tasks that compute metrics in parallel."""
