"""Layers and tensor operations that do not depend on a table's feature specification."""
