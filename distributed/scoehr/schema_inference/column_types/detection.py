"""Infer one column's type from its name and values.

When the evidence is weak, the detectors prefer the type that cannot disclose a value.
"""

import pyarrow as pa

from scoehr.common.limits import MAX_CARDINALITY
from scoehr.common.parsed_column import get_value_dtype
from scoehr.io.file_metadata import ColumnMetadata
from scoehr.schema.column_types import AnyColumnType, CategoryType, TextType
from scoehr.schema_inference.column_types import identifiers, pii, value_types
from scoehr.schema_inference.column_types.profile import ColumnProfile

_TYPE_DETECTORS = (
    value_types.detect_flag,
    identifiers.detect_patient_key,
    value_types.detect_date,
    pii.detect_pii_by_name,
    pii.detect_pii_by_values,
    identifiers.detect_key_by_name,
    value_types.detect_labeled_category,
    value_types.detect_medical_code,
    identifiers.detect_key_by_values,
    value_types.detect_numeric_type,
)
"""The first match wins. Detectors of identifying values precede those of types whose values the model stores."""


def infer_column_type(name: str, column: pa.ChunkedArray, metadata: ColumnMetadata) -> AnyColumnType:
    """Infer the type of one column. Its `why` field gives the reason, which never contains a cell value.

    Args:
        name: The column name.
        column: The column's values.
        metadata: The value labels and missing-value codes that the input file defines for the column.
    """
    dtype = get_value_dtype(column.type)
    if pa.types.is_nested(dtype) or "binary" in str(dtype) or isinstance(dtype, pa.BaseExtensionType):
        return TextType(why="nested, binary and extension types are not modeled")
    profile = ColumnProfile.from_column(name, column, metadata)
    if not profile.cardinality:
        return CategoryType(why="all values are missing")
    column_type = _run_detectors(profile)
    if column_type.kind in ("category", "pseudonym") and profile.cardinality > MAX_CARDINALITY:
        return TextType(why=f"more than {MAX_CARDINALITY:,} distinct values")
    return column_type


def _run_detectors(profile: ColumnProfile) -> AnyColumnType:
    for detect_type in _TYPE_DETECTORS:
        if column_type := detect_type(profile):
            return column_type
    return value_types.infer_fallback_type(profile)
