"""Record linkage: determine which rows belong to the same patient.

All disclosure controls and data splits count the patients that this package identifies.
"""
