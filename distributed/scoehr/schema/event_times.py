"""Convert the time column of a child table to numbers and back."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scoehr.common.parsed_column import factorize_column
from scoehr.schema.column_types import ColumnType, DateType, OrderedType
from scoehr.schema.database_schema import TimeKind

ELAPSED_TIME_PATTERN = r"^(?P<hours>\d{1,5}):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d))?$"


def parse_times(column: pa.ChunkedArray, column_type: ColumnType, kind: TimeKind) -> np.ndarray:
    """Return each row's time, or NaN if it has none, shape (row_count,).

    Args:
        column: A time column, or the start or end column of its parent.
        column_type: The complete type of `column`.
        kind: A `date` becomes seconds since 1970 and `elapsed` text becomes seconds. An `offset` keeps its unit.
    """
    if kind == "elapsed":
        values, value_indices = factorize_column(column)
        fields = pc.extract_regex(values.cast(pa.string()), ELAPSED_TIME_PATTERN).flatten()
        hours, minutes, seconds = (
            pc.utf8_lpad(field, 1, "0").cast(pa.float64()).to_numpy(zero_copy_only=False) for field in fields
        )
        return (3600 * hours + 60 * minutes + seconds)[value_indices]
    assert isinstance(column_type, OrderedType)
    numbers = column_type.parse_column(column).to_numbers()
    return numbers * column_type.unit_seconds if isinstance(column_type, DateType) else numbers


def format_elapsed_times(seconds: np.ndarray, has_seconds: bool = False) -> pa.Array:
    """Format non-negative `seconds` as `HH:MM`, or as `HH:MM:SS` if `has_seconds`. NaN becomes null."""
    is_missing = np.isnan(seconds)
    whole_seconds = np.rint(np.nan_to_num(seconds)).astype(np.int64)
    fields = [whole_seconds // 3600, whole_seconds // 60 % 60]
    if has_seconds:
        fields.append(whole_seconds % 60)
    texts = [pc.utf8_lpad(pa.array(field, mask=is_missing).cast(pa.string()), 2, "0") for field in fields]
    return pc.binary_join_element_wise(*texts, ":")
