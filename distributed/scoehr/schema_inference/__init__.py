"""Infer a table's schema: column types, patient grouping, constraints and visit structure.

`infer.py` is the entry point. Anything that the user's schema declares is kept and is not inferred.
"""
