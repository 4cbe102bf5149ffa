"""The saved model, and migrations from its earlier formats."""
