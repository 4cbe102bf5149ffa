"""Preprocessing for tables with several ordered visits per patient: length limits, history features and fitting."""
