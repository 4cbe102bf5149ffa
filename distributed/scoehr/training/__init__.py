"""Training stages, optimizers, batch sources, the training loop and post-training calibration."""
