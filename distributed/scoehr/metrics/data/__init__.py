"""Encode real and synthetic tables for the metrics, independently of the generator's own codec."""
