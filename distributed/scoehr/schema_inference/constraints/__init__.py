"""Mine the constraints that a table satisfies. `pipeline.py` runs the mining passes in order."""
