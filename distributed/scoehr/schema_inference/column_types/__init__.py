"""Column type detectors. `detection.py` runs them in priority order."""

from scoehr.schema_inference.column_types.detection import infer_column_type
from scoehr.schema_inference.column_types.profile import LOW_CONFIDENCE_PREFIX

__all__ = ["LOW_CONFIDENCE_PREFIX", "infer_column_type"]
