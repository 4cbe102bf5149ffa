"""Infer the order of a patient's visits, and the constraints that hold within and between visits."""
