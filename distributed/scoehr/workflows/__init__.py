"""Multi-step commands as plain functions."""
