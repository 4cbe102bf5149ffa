"""Generate rows from a trained model: unconditionally, under conditions, as patient sequences, or by imputation."""
