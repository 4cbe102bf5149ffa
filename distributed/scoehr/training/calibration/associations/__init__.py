"""Calibration of regression coefficients: select the significant associations, and match those exactly."""
