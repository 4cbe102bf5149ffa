"""Hyperparameter search spaces, trial records and results. `scoehr.cluster.tune` runs the trials."""
